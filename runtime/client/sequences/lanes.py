"""One enclave, and a thread that watches whether it still answers and has tokens."""

import math
import threading
import time
import weakref
from collections.abc import Sequence

from semiopen.formats.errors import EnclaveError, LicenseError, SemiOpenError
from semiopen.formats.wire.frames import Dtype, Status
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.connection import Locator, UnreachableError
from semiopen.runtime.client.sequences.rounds import Rounds
from semiopen.runtime.client.sequences.spans import Want

_TICK_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # A step that takes longer is checked on, and again as often.


class Lane:
    def __init__(
        self,
        locator: Locator,
        dtype: Dtype,
        width: int,
        can_crop: bool,
        max_bytes: int,
        step_seconds: int,
    ) -> None:
        # A connection of its own, whose states no other user of the enclave can end.
        self._client = EnclaveClient(locator, waits=False)
        self._rounds = Rounds(self._client, dtype, width, can_crop, max_bytes)
        self.prefixes = self._rounds.prefixes
        self._step_seconds = step_seconds
        self.trouble: SemiOpenError | None = None  # As of the last step or check.
        self._silent_since = math.inf
        self._lock = threading.Lock()
        self._check: threading.Event | None = None  # Set when the check under way has ended.
        self._checked_at = -math.inf
        threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    @property
    def is_refusing(self) -> bool:
        """Whether its trouble is anything but silence."""
        trouble = self.trouble
        return trouble is not None and not isinstance(
            trouble.__cause__ or trouble, UnreachableError
        )

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether it may only be restarting."""
        give_up = self._silent_since + self._client.locator.reconnect_seconds
        return isinstance(self.trouble, UnreachableError) and time.monotonic() < give_up

    def answer(self, wants: Sequence[Want]) -> SemiOpenError | None:
        """The failure that left some of them open, if any."""
        try:
            self._rounds.answer(wants)
        except SemiOpenError as error:
            self._note(error)
            return error
        except BaseException:  # Ctrl-C may have come between a sequence's tokens and its outputs.
            self.prefixes.clear()
            raise
        if self.trouble is not None:
            self.check()  # They may all have been answered from memory.
        return None

    def check(self) -> threading.Event:
        """Log in afresh, which spends no tokens, and bring `trouble` up to date."""
        with self._lock:
            if self._check is None:
                self._check = threading.Event()
                threading.Thread(target=self._run_check, args=(self._check,), daemon=True).start()
            return self._check

    def _run_check(self, ended: threading.Event) -> None:
        try:
            self._note(_shortage(self._client.status()))
        except SemiOpenError as error:
            self._note(error)
        finally:
            with self._lock:
                self._check, self._checked_at = None, time.monotonic()
            ended.set()

    def _note(self, trouble: SemiOpenError | None) -> None:
        if isinstance(trouble, UnreachableError):
            self._silent_since = min(self._silent_since, time.monotonic())
        else:
            self._silent_since = math.inf
        # Its traceback holds a whole call's tokens.
        self.trouble = trouble and trouble.with_traceback(None)

    def tend(self) -> None:
        now, sent_at = time.monotonic(), self._rounds.sent_at
        if sent_at is not None and now > max(sent_at, self._checked_at) + _PATIENCE_SECONDS:
            self._check_on_step(sent_at)
        elif self.trouble is not None:
            pause = _TICK_SECONDS if self.is_worth_waiting_for else _PATIENCE_SECONDS
            if now > self._checked_at + pause:
                self.check()

    def _check_on_step(self, sent_at: float) -> None:
        problem: SemiOpenError | None = None
        if time.monotonic() > sent_at + self._step_seconds:
            problem = EnclaveError(
                f"The enclave has not answered a step in {self._step_seconds:,} seconds.",
                "Restart it.",
            )
        else:
            try:
                self._client.check_on_connection()
            except UnreachableError as error:
                problem = error
        self._checked_at = time.monotonic()
        if problem is not None and self._rounds.sent_at == sent_at:
            self._client.interrupt(problem)


def _watch(lane: "weakref.ref[Lane]") -> None:
    while (alive := lane()) is not None:
        alive.tend()
        del alive
        time.sleep(_TICK_SECONDS)


def _shortage(status: Status) -> LicenseError | None:
    if said := status.notices.get("spent"):
        return LicenseError(said)
    if status.is_out_of_tokens:
        return LicenseError(
            "The enclave's lease has no tokens left.",
            status.renewal or "Ask the vendor to top up the licence.",
        )
    return None
