"""Sharing a call's spans among the enclaves that can serve, and waiting when none can."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.wire.frames import Dtype
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.connection import UnreachableError
from semiopen.runtime.client.sequences.lanes import Lane
from semiopen.runtime.client.sequences.placement import place
from semiopen.runtime.client.sequences.spans import Rows, Span, Want

_CHECK_SECONDS = 2.0
_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.25
_MAX_RETURNS = 3  # Of one enclave within one call. Each may cost the call's tokens again.


class Sequences:
    """The sealed layers' outputs for a server's sequences. Safe across threads, but not forks.

    Which outputs a span gets depends on its tokens alone, so the sealed layers' output for a token
    must not depend on how many follow it.
    """

    def __init__(
        self,
        client: EnclaveClient,
        dtype: Dtype,
        width: int,
        *,
        can_crop: bool,
        max_bytes: int = 1 << 30,
        step_seconds: int = 1800,
    ) -> None:
        """`can_crop` is false if any sealed layer's state continues only at its whole length.

        `step_seconds` is the most to wait for an enclave that lets clients in, yet does not answer.
        """
        locators = client.locator.each()
        share = max_bytes // len(locators)
        self._lanes = [Lane(each, dtype, width, can_crop, share, step_seconds) for each in locators]
        self._threads = ThreadPoolExecutor(len(locators), "semiopen")
        self._lock = threading.Lock()

    def outputs(self, spans: Sequence[Span]) -> list[Rows | SemiOpenError]:
        """For each span [its tokens from `start`, width * bytes], or why there is no output."""
        wants = [Want(span) for span in spans]
        with self._lock:
            self._answer(wants)
        return [want.result() for want in wants]

    def finish(self, keys: Iterable[Hashable]) -> None:
        """These are no longer live. What they leave is reused until it is evicted."""
        with self._lock:
            for key in keys:
                for lane in self._lanes:
                    lane.prefixes.finish(key)

    def trouble(self) -> SemiOpenError | None:
        """Why no enclave can serve now. It spends no tokens, and does not wait for a step."""
        return None if self._check(self._lanes) else self._reason({})

    def _answer(self, wants: list[Want]) -> None:
        refusals: dict[Lane, SemiOpenError] = {}
        silences: Counter[Lane] = Counter()
        while wants := [want for want in wants if want.is_open]:
            left = [lane for lane in self._lanes if lane not in refusals]
            if not (lanes := self._usable(left)):
                reason = self._reason(refusals)
                for want in wants:
                    want.error = reason
                return
            for lane, failure in self._share(wants, lanes):
                silences[lane] += 1
                if not isinstance(failure, UnreachableError) or silences[lane] > _MAX_RETURNS:
                    refusals[lane] = failure

    def _usable(self, lanes: list[Lane]) -> list[Lane]:
        if well := [lane for lane in lanes if lane.trouble is None]:
            return well
        while not (well := self._check(lanes)):
            # Only a step shows whether what is left of a lease is enough, say.
            if refusing := [lane for lane in lanes if lane.is_refusing]:
                return refusing
            if not any(lane.is_worth_waiting_for for lane in lanes):
                break
            time.sleep(_RETRY_SECONDS)
        return well

    def _check(self, lanes: list[Lane]) -> list[Lane]:
        """The first to show that they can serve."""
        checks = {lane: lane.check() for lane in lanes}
        give_up = time.monotonic() + _CHECK_SECONDS
        while True:
            pending = [check for check in checks.values() if not check.is_set()]
            well = [lane for lane in lanes if checks[lane] not in pending and lane.trouble is None]
            if well or not pending or time.monotonic() > give_up:
                return well
            pending[0].wait(_POLL_SECONDS)

    def _share(self, wants: list[Want], lanes: list[Lane]) -> list[tuple[Lane, SemiOpenError]]:
        """Have the lanes answer at once. Returns those that failed."""
        for resting in self._lanes:
            if resting not in lanes:  # So that a key is live in one place.
                for want in wants:
                    resting.prefixes.finish(want.key)
        shares = place(wants, [lane.prefixes for lane in lanes]) if len(lanes) > 1 else [wants]
        (own, share), *others = [each for each in zip(lanes, shares, strict=True) if each[1]]
        futures = {lane: self._threads.submit(lane.answer, theirs) for lane, theirs in others}
        try:
            failures = {own: own.answer(share)}
        finally:
            if futures:
                wait(futures.values())
        failures |= {lane: future.result() for lane, future in futures.items()}
        return [(lane, failure) for lane, failure in failures.items() if failure is not None]

    def _reason(self, refusals: dict[Lane, SemiOpenError]) -> SemiOpenError:
        """An enclave's own word is given in preference to another's silence."""
        known = [each for lane in self._lanes if (each := refusals.get(lane, lane.trouble))]
        known.sort(key=lambda each: isinstance(each, UnreachableError))
        if not known:
            return EnclaveError(f"The enclave has not answered in {_CHECK_SECONDS:.0f} seconds.")
        # A copy, since the caller may raise it, and so give it a traceback.
        return type(known[0])(known[0].message, known[0].hint)
