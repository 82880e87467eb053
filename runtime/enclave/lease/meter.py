"""Counting tokens and time against a lease."""

import datetime
import math
import threading
import time
from dataclasses import dataclass
from typing import Any

from semiopen.formats.errors import LicenseError
from semiopen.formats.licensing.key_release import Demand, Lease

_EXPIRY_NOTICE_SECONDS = 7 * 86_400
OUTAGE_SECONDS = 60  # Longer than a restart of a broker or its database.
_LAST_CHANCE_SECONDS = 2  # In a longer outage. A server's scheduler may be the one that waits.
_LEAST_PAUSE_SECONDS = 0.5
_SETTLING_SECONDS = 1


def steady_clock() -> float:
    # Unlike the monotonic clock, this one runs on while the machine is suspended.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


@dataclass(eq=False)
class _Call:
    """One that waits for tokens."""

    tokens: int
    came_at: float
    requests_before: int
    failures_before: int
    is_charged: bool = False


class Meter:
    """Unmetered until it is given a lease. Safe across threads."""

    def __init__(self, can_wait: bool) -> None:
        self._can_wait = can_wait
        self._changed = threading.Condition()
        self._lease: Lease | None = None
        self._is_closed = False
        self._deadline = math.inf
        self._renew_at = math.inf
        self._left = 0
        self._used = 0
        self._unsettled = 0  # Of those used, the tokens that may yet be refunded.
        self._carried = 0  # What was left when the last request was made.
        self._level = 0  # What the last grant topped that up to.
        self._waiting: list[_Call] = []
        self._is_short = False  # A call that cannot wait has wanted more tokens than there were.
        self._refusal: str | None = None  # Of the last call, until more tokens come.
        self._refused_tokens = 0
        self._requests = 0
        self._granted_request = 0
        self._failures = 0
        self._trouble: str | None = None
        self._troubled_since = math.inf
        self._may_pass = False

    @property
    def tokens_left(self) -> int:
        return self._left

    @property
    def has_ended(self) -> bool:
        return self._is_closed or steady_clock() >= self._deadline

    @property
    def trouble(self) -> str | None:
        return self._trouble

    def open_request(self) -> tuple[int, Demand]:
        """The tokens left and the demand, for the request that the next `credit` answers."""
        with self._changed:
            self._requests += 1
            self._carried = self._left
            # A refused call stays wanted, since health checks fail until tokens come.
            refused = self._refused_tokens if self._refusal else 0
            wanted = max(refused, sum(call.tokens for call in self._waiting))
            # The vendor bills what is reported, so the count must never have to go back.
            used = self._used - self._unsettled
            return self._left, Demand(used_tokens=used, wanted_tokens=wanted)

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
            self._level = self._carried + lease.tokens
            if lease.tokens:
                self._refusal = None
            self._deadline = steady_clock() + seconds
            self._renew_at = steady_clock() + seconds / 2
            self._granted_request = self._requests
            self._trouble, self._troubled_since, self._is_short = None, math.inf, False
            self._serve_waiting()

    def note_trouble(self, trouble: str, *, may_pass: bool = False) -> None:
        """An attempt at renewal has failed. Calls wait out a trouble that `may_pass` by itself."""
        with self._changed:
            self._trouble, self._may_pass, self._is_short = trouble, may_pass, False
            self._troubled_since = min(self._troubled_since, steady_clock())
            self._failures += 1
            self._serve_waiting()

    def spend(self, tokens: int) -> None:
        """Count tokens before they are computed, or raise. `settle` must follow."""
        with self._changed:
            self._require_running()
            if self._lease is not None and (self._waiting or tokens > self._left):
                self._wait_for(_Call(tokens, steady_clock(), self._requests, self._failures))
            else:
                self._charge(tokens)

    def settle(self, tokens: int, refunded: int = 0) -> None:
        """End a call that spent `tokens`, and take back those that were never computed."""
        with self._changed:
            self._unsettled -= tokens
            self._used -= refunded
            if self._lease is not None:
                self._left += refunded
            if refunded or self._is_closed:
                self._serve_waiting()

    def _require_running(self) -> None:
        if self.has_ended:
            raise LicenseError(f"The enclave's lease has ended. {self._trouble or ''}".strip())

    def _charge(self, tokens: int) -> None:
        self._used += tokens
        self._unsettled += tokens
        self._refusal = None
        if self._lease is not None:
            self._left -= tokens
            if self._is_low() or not self._left:
                self._changed.notify_all()

    def _is_low(self) -> bool:
        # With the allowance spent, it asks again for tokens only once it has too few.
        has_more = self._lease is not None and self._lease.license_tokens_left > 0
        return has_more and self._left < self._level // 2

    def _serve_waiting(self) -> None:
        """In turn, or small calls would use up every top-up while a large one waits."""
        for call in list(self._waiting):
            if call.tokens <= self._left and not self.has_ended:
                self._charge(call.tokens)
                call.is_charged = True
                self._waiting.remove(call)
            elif self._may_come(call) and not self._trouble:
                break
        self._changed.notify_all()

    def _may_come(self, call: _Call) -> bool:
        """By the last grant. If not, the call waits only in case the terms have changed."""
        lease = self._lease
        return bool(lease and lease.license_tokens_left and call.tokens <= lease.lease_tokens)

    def _is_denied(self, call: _Call) -> bool:
        if self._granted_request > call.requests_before and not self._may_come(call):
            return True
        # Two, since one attempt may have been under way when this call came.
        if not self._trouble or self._failures < call.failures_before + 2:
            return False
        return not (self._may_pass and self._lease and self._lease.license_tokens_left)

    def _seconds_to_wait(self, call: _Call) -> float:
        outage_end = min(call.came_at, self._troubled_since) + OUTAGE_SECONDS
        give_up = max(outage_end, call.came_at + _LAST_CHANCE_SECONDS)
        return min(give_up, self._deadline) - steady_clock() if self._can_wait else 0

    def _wait_for(self, call: _Call) -> None:
        self._waiting.append(call)
        self._serve_waiting()
        while not (call.is_charged or self.has_ended or self._is_denied(call)):
            if (seconds := self._seconds_to_wait(call)) <= 0:
                break
            self._changed.wait(seconds)
        if call.is_charged:
            return
        self._waiting.remove(call)
        try:
            self._require_running()
            if call.tokens > self._left:
                raise self._refuse(call.tokens)
            self._charge(call.tokens)  # It has waited long enough for its turn.
        finally:
            self._serve_waiting()

    def _refuse(self, tokens: int) -> LicenseError:
        self._is_short = not self._can_wait
        if self._lease is not None and tokens > (most := self._lease.lease_tokens):
            return LicenseError(
                f"This call has {tokens:,} tokens, and a whole lease only {most:,}.",
                "Use a smaller batch, or ask the vendor for larger leases.",
            )
        refusal = LicenseError(
            f"This call has {tokens:,} tokens, and the lease {self._left:,} left.",
            self._trouble or "Ask the vendor to top up the licence.",
        )
        self._refusal, self._refused_tokens = str(refusal), tokens
        return refusal

    def _is_awaited(self) -> bool:
        return self._is_short or not all(map(self._is_denied, self._waiting))

    def await_renewal_due(self) -> bool:
        """Wait until a call needs tokens, or half of the tokens or time is gone.

        False once the lease has ended.
        """
        with self._changed:
            while not self.has_ended:
                # Health checks keep calls away from a spent enclave, so it looks for a top-up
                # unasked. Across an air gap, that would use up the licence's nonces.
                is_spent = self._can_wait and (self._refusal is not None or not self._left)
                if (
                    self._is_awaited()
                    or is_spent
                    or self._is_low()
                    or steady_clock() >= self._renew_at
                ):
                    return True
                self._changed.wait(min(1.0, self._renew_at - steady_clock()))
            return False

    def pause(self, seconds: float) -> None:
        """Wait between attempts at renewal, but only briefly once there is a new reason to ask."""

        def is_over() -> bool:
            return self._is_closed or self._is_awaited() or (self._is_low() and not self._trouble)

        with self._changed:
            time_to_ask = steady_clock() + seconds
            self._changed.wait_for(lambda: self._is_closed, _LEAST_PAUSE_SECONDS)
            self._changed.wait_for(is_over, time_to_ask - steady_clock())

    def close(self) -> int:
        """Refuse every later call, and return the tokens used in all."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._unsettled, _SETTLING_SECONDS)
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
            if self._trouble and self._left < self._level / 4:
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
