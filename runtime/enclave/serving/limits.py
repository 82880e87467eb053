"""The limits that an operator can set on an enclave."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from semiopen.formats.errors import EnclaveError, SemiOpenError


@dataclass(frozen=True)
class Limits:
    cache_bytes: int = 4 << 30
    step_bytes: int = 8 << 30
    clients: int = 256
    steps_per_second: int = 10_000  # For each client.

    def __post_init__(self) -> None:
        for limit in fields(self):
            if getattr(self, limit.name) < 1:
                raise SemiOpenError(f"The enclave's limit on {limit.name} must be at least 1.")


class ByteBudget:
    """Bytes that threads hold at once."""

    def __init__(self, max_bytes: int) -> None:
        self._free = max_bytes
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        with self._lock:
            if count > self._free:
                raise EnclaveError(
                    "The calls that the enclave has in hand fill its memory.",
                    "Try again shortly, or raise --step-mib of `semiopen enclave serve`.",
                )
            self._free -= count
        try:
            yield
        finally:
            with self._lock:
                self._free += count
