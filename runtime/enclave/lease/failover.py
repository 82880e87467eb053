"""Asking several peers the same thing, so that none that is down or frozen holds up the answer."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from semiopen.formats.errors import OutageError, SemiOpenError

_HEAD_START_SECONDS = 2.0

_Peer = TypeVar("_Peer")
_Reply = TypeVar("_Reply")


class Failover(Generic[_Peer, _Reply]):
    """One question, which must be safe to put more than once."""

    def __init__(self, peers: Sequence[_Peer], ask: Callable[[_Peer], _Reply]) -> None:
        self.peers, self._ask = peers, ask
        self._outcomes: queue.SimpleQueue[tuple[_Peer, _Reply | Exception]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.failures: dict[_Peer, SemiOpenError] = {}

    def first_reply(self, seconds: float) -> tuple[_Peer, _Reply] | None:
        """Each peer is asked when the one before has failed, or has had its head start.

        A slow peer is never dropped, since it may be the only one that is well.
        """
        give_up = time.monotonic() + seconds
        head_start = min(_HEAD_START_SECONDS, seconds / len(self.peers))
        unasked, pending = list(self.peers), set[_Peer]()
        while (unasked or pending) and (left := give_up - time.monotonic()) > 0:
            if unasked:
                pending.add(peer := unasked.pop(0))
                self._start(peer)
            try:
                peer, outcome = self._outcomes.get(timeout=min(head_start, left))
            except queue.Empty:
                # While one hangs, another may have come back.
                down = [each for each, why in self.failures.items() if isinstance(why, OutageError)]
                unasked = unasked or [each for each in down if each not in pending]
                continue
            pending.remove(peer)
            if not isinstance(outcome, Exception):
                return peer, outcome
            if not isinstance(outcome, SemiOpenError):
                raise outcome
            self.failures[peer] = outcome
        return None

    def await_stragglers(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        for thread in list(self._threads):
            if thread.is_alive():
                thread.join(max(0, give_up - time.monotonic()))

    def _start(self, peer: _Peer) -> None:
        def attempt() -> None:
            try:
                self._outcomes.put((peer, self._ask(peer)))
            except Exception as error:
                self._outcomes.put((peer, error))

        self._threads.append(thread := threading.Thread(target=attempt, daemon=True))
        thread.start()
