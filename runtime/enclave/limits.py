"""The limits that an operator can set on an enclave."""

import threading
import time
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


class RateLimit:
    """A token bucket that holds one second's worth. Not safe across threads."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._level = float(per_second)
        self._time = time.monotonic()

    def admits(self) -> bool:
        now = time.monotonic()
        self._level = min(self._per_second, self._level + (now - self._time) * self._per_second)
        self._time = now
        if self._level < 1:
            return False
        self._level -= 1
        return True
