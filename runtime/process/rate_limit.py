"""Limiting how often one peer may call."""

import time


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
