"""The limits that an operator can set on an enclave."""

import time
from dataclasses import dataclass, fields

from semiopen.formats.errors import SemiOpenError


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
