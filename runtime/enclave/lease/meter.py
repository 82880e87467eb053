"""Counting tokens and time against a lease."""

import datetime
import math
import threading
import time
from typing import Any

from semiopen.formats.errors import LicenseError
from semiopen.formats.licensing.key_release import Lease

_EXPIRY_NOTICE_SECONDS = 7 * 86_400
_WAIT_FOR_TOKENS_SECONDS = 30


def steady_clock() -> float:
    # Unlike the monotonic clock, this one runs on while the machine is suspended.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Meter:
    """Unmetered until it is given a lease. Safe across threads."""

    def __init__(self, can_wait: bool) -> None:
        self._can_wait = can_wait
        self._changed = threading.Condition()
        self._lease: Lease | None = None
        self._deadline = math.inf
        self._renew_at = math.inf
        self._renew_below = 0
        self._is_short = False  # A call has wanted more tokens than there were.
        self._refusal: str | None = None  # Of the last call, until more tokens come.
        self._is_closed = False
        self._attempts = 0
        self._waiting: list[object] = []
        self._left = 0
        self._used = 0
        self._trouble: str | None = None

    @property
    def tokens_left(self) -> int:
        return self._left

    @property
    def has_ended(self) -> bool:
        return self._is_closed or steady_clock() >= self._deadline

    @property
    def trouble(self) -> str | None:
        return self._trouble

    def credit(self, lease: Lease, asked_at: float) -> None:
        with self._changed:
            if self.has_ended:
                return
            held_back = max(0, steady_clock() - asked_at - lease.transit_seconds)
            seconds = min(lease.seconds - held_back, lease.license_expires - time.time())
            if self._lease is not None:
                seconds = max(seconds, self._deadline - steady_clock())
            self._lease = lease
            self._left += lease.tokens
            if lease.tokens:
                self._refusal = None
            self._deadline = steady_clock() + seconds
            self._renew_at = steady_clock() + seconds / 2
            # With the allowance spent, it asks again for tokens only once it has too few.
            self._renew_below = lease.lease_tokens // 2 if lease.license_tokens_left else 0
            self._attempted(None)

    def note_trouble(self, trouble: str) -> None:
        with self._changed:
            self._attempted(trouble)

    def _attempted(self, trouble: str | None) -> None:
        self._trouble = trouble
        self._attempts += 1
        self._is_short = False  # A call that still waits says so again.
        self._changed.notify_all()

    def spend(self, tokens: int) -> None:
        """Count tokens before they are computed, or raise."""
        with self._changed:
            if self._lease is not None and (self._waiting or tokens > self._left):
                self._wait_for(tokens, self._lease.lease_tokens)
            if self.has_ended:
                raise LicenseError(f"The enclave's lease has ended. {self._trouble or ''}".strip())
            self._used += tokens
            self._refusal = None
            if self._lease is not None:
                self._left -= tokens
                if self._left < self._renew_below:
                    self._changed.notify_all()

    def refund(self, tokens: int) -> None:
        """Take back the count of tokens that were never computed."""
        with self._changed:
            self._used -= tokens
            if self._lease is not None:
                self._left += tokens
                self._changed.notify_all()

    def _wait_for(self, tokens: int, lease_tokens: int) -> None:
        give_up = steady_clock() + _WAIT_FOR_TOKENS_SECONDS * self._can_wait
        # Two, since one may have been under way, for fewer tokens, when this call came.
        last_attempt = self._attempts + 2
        # In turn, or small calls would use up every top-up while a large one waits. A call that
        # is larger than a lease holds nobody up: it waits only in case the terms have changed.
        turn = object()
        if tokens <= lease_tokens:
            self._waiting.append(turn)
        try:
            while (lease := self._lease) is not None and not self.has_ended:
                is_late = steady_clock() >= give_up
                if tokens <= self._left:
                    if is_late or not self._waiting or self._waiting[0] is turn:
                        return
                else:
                    if not self._is_short:
                        self._is_short = True
                        self._changed.notify_all()
                    may_come = lease.license_tokens_left and tokens <= lease.lease_tokens
                    if is_late or (
                        self._attempts >= last_attempt and (self._trouble or not may_come)
                    ):
                        refusal = self._too_few(tokens, lease)
                        if tokens <= lease.lease_tokens:
                            self._refusal = str(refusal)
                        raise refusal
                self._changed.wait(give_up - steady_clock())
        finally:
            if turn in self._waiting:
                self._waiting.remove(turn)
                self._changed.notify_all()

    def _too_few(self, tokens: int, lease: Lease) -> LicenseError:
        if tokens > lease.lease_tokens:
            return LicenseError(
                f"This call has {tokens:,} tokens, and a whole lease only {lease.lease_tokens:,}.",
                "Use a smaller batch, or ask the vendor for larger leases.",
            )
        return LicenseError(
            f"This call has {tokens:,} tokens, and the lease {self._left:,} left.",
            self._trouble or "Ask the vendor to top up the licence.",
        )

    def await_renewal_due(self) -> bool:
        """Wait until half of the lease's tokens or time is gone. False once it has ended."""
        with self._changed:
            while not self.has_ended:
                # Health checks keep calls away from a spent enclave, so it looks for a top-up
                # unasked. Across an air gap, that would use up the licence's nonces.
                is_spent = self._can_wait and (self._refusal is not None or not self._left)
                if (
                    self._is_short
                    or is_spent
                    or self._left < self._renew_below
                    or steady_clock() >= self._renew_at
                ):
                    return True
                self._changed.wait(min(1.0, self._renew_at - steady_clock()))
            return False

    def pause(self, seconds: float) -> None:
        """Wait between attempts at renewal, but only briefly once a call is short of tokens."""
        with self._changed:
            time_to_ask = steady_clock() + seconds
            self._changed.wait_for(lambda: self._is_closed, min(seconds, 0.5))
            self._changed.wait_for(
                lambda: self._is_closed or self._is_short, time_to_ask - steady_clock()
            )

    def close(self) -> int:
        """Refuse every later call, and return the tokens used in all."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            return self._used

    def notices(self) -> dict[str, str]:
        """What is about to run out, by kind."""
        with self._changed:
            lease, notices = self._lease, {}
            if lease is None:
                return {}
            why = f" {self._trouble}" if self._trouble else ""
            seconds = max(0, self._deadline - steady_clock())
            if seconds < lease.lease_seconds / 4:
                notices["lease_time"] = f"The enclave's lease ends in {seconds:.0f} seconds.{why}"
            if self._trouble and self._left < lease.lease_tokens / 4:
                notices["lease_tokens"] = (
                    f"The enclave's lease has {self._left:,} tokens left.{why}"
                )
            if self._refusal is not None:
                notices["spent"] = f"The enclave refused its last call. {self._refusal}"
            if (left := self._left + lease.license_tokens_left) < lease.license_tokens / 10:
                notices["license_tokens"] = f"The licence has {left:,} tokens left."
            if lease.license_expires - time.time() < _EXPIRY_NOTICE_SECONDS:
                end = datetime.datetime.fromtimestamp(lease.license_expires, datetime.UTC)
                notices["license_time"] = f"The licence expires at {end:%Y-%m-%d %H:%M} UTC."
            return notices

    def status_fields(self) -> dict[str, Any]:
        with self._changed:
            if self._lease is None:
                return {"tokens_used": self._used}
            return {
                "tokens_used": self._used,
                "license_id": self._lease.license_id,
                "lease": self._lease.number,
                "tokens_left": self._left,
                "seconds_left": max(0, int(self._deadline - steady_clock())),
                "license_tokens_left": self._lease.license_tokens_left,
                "license_expires": self._lease.license_expires,
                "renewal": self._trouble,
                "notices": self.notices(),
            }
