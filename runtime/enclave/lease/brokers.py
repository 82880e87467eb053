"""The grant source of a licence with brokers: any that works, and a place for what none takes."""

import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from semiopen.formats.errors import GrantError, OutageError, ProtocolError, SemiOpenError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.licensing.key_release import Answer, Challenge, Check, RefusalError
from semiopen.formats.licensing.license import License, read_license
from semiopen.runtime.enclave.lease.failover import Failover
from semiopen.runtime.enclave.lease.grant_sources import (
    CHALLENGE_SECONDS,
    GRANT_SECONDS,
    STATEMENT_SECONDS,
    HttpGrantSource,
    PartlyRefusedError,
    SilenceError,
    StatementRefusedError,
    is_stale,
)
from semiopen.runtime.enclave.lease.key_request import agreed_protocol
from semiopen.runtime.enclave.lease.statements import Outbox, Settlement

_log = logging.getLogger("semiopen.enclave")

_FIRST_CONTACT_SECONDS = 5  # Silence for longer is taken for a wrong address.
_RETRY_SECONDS = 0.5

_Reply = TypeVar("_Reply")


class Brokers:
    """They share a ledger, so any of them may get any message, and more than once."""

    is_manual = False

    def __init__(
        self, license_path: StrPath, license: License, url: str | None, statements: Path
    ) -> None:
        self._path, self._license, self._url = user_path(license_path).absolute(), license, url
        self._sources = self._sources_of(license)  # The one that last worked comes first.
        self._file_version: tuple[int, ...] = ()
        self._outbox = Outbox(statements, license.terms.license_id)
        self._sending_kept = threading.Lock()
        self._has_made_contact = self._has_been_granted = self._has_reported = False
        self._last_exchange: Failover[HttpGrantSource, Any] | None = None
        self._issuer: HttpGrantSource | None = None  # Of the last nonce, until that gets a grant.
        # Each copy of a request that was not refused may have been debited, and its answer lost.
        self._unrefused = 0
        self._counting = threading.Lock()

    def challenge(self) -> bytes:
        # With the wrong ledger or the wrong time, a broker gives nonces that no other takes.
        self._sources = sorted(self._sources, key=lambda each: each is self._issuer)
        give_up = time.monotonic() + _FIRST_CONTACT_SECONDS
        while True:
            try:
                self._issuer, offer = self._ask(self._failover(self._offer), CHALLENGE_SECONDS)
                return offer
            except SilenceError as error:
                if self._has_made_contact:
                    raise
                if time.monotonic() >= give_up:
                    raise GrantError(error.message, error.hint) from None
            time.sleep(_RETRY_SECONDS)

    def exchange(self, request: bytes) -> bytes:
        is_first = not self._has_been_granted
        if is_first:
            # The licence may have no other tokens. But the request's nonce does not wait for long.
            self._send_earlier(STATEMENT_SECONDS)
        self._last_exchange = failover = self._failover(lambda one: self._decision(one, request))
        try:
            _, answer = self._ask(failover, GRANT_SECONDS, is_request=True)
        except RefusalError as refusal:
            answer = Answer(failures=refusal.failures)
        if answer.granted is not None:
            self._has_been_granted, self._issuer = True, None
        if not is_first and self._outbox.kept():
            threading.Thread(target=self._send_earlier, daemon=True).start()
        return answer.to_bytes()

    def report(self, statement: bytes) -> None:
        with self._counting:
            self._has_reported = True
            if not self._unrefused:
                return
        try:
            path = self._outbox.keep(statement)
            fate = f"Its statement is kept as {path}, for the next enclave to send."
        except OSError as error:
            path, fate = None, f"Nor could its statement be kept: {error}."
        if self._last_exchange is not None and not self._has_been_granted:
            # The ledger knows nothing of an enclave until its first request has been decided.
            self._last_exchange.await_stragglers(STATEMENT_SECONDS)
        try:
            self._deliver(statement)
        except SemiOpenError as error:
            raise GrantError(error.message, fate) from None
        if path is not None:
            with contextlib.suppress(OSError):
                path.unlink()

    def send_kept(self) -> Settlement:
        return self._outbox.send_kept(self._deliver)

    def _offer(self, source: HttpGrantSource) -> bytes:
        challenge, what = source.challenge(), f"The challenge of {source.url}"
        agreed_protocol(challenge, what, self._license.terms.is_simulated)
        Challenge.parse(challenge, what)
        return challenge

    def _decision(self, source: HttpGrantSource, request: bytes) -> Answer:
        with self._counting:
            if self._has_reported:  # A first lease that came after the statement would be lost.
                raise GrantError("The enclave has stopped.")
            self._unrefused += 1
        answer = Answer.parse(source.exchange(request), f"The answer of {source.url}")
        if answer.granted is None:
            with self._counting:
                self._unrefused -= 1
            if _may_be_own_fault({failure.check for failure in answer.failures}):
                raise RefusalError(answer.failures)
        return answer

    def _send_earlier(self, seconds: float = math.inf) -> None:
        if self._sending_kept.acquire(blocking=False):
            try:
                if sent := self._outbox.send_kept(self._deliver, seconds).sent:
                    _log.info("Statements of earlier enclaves sent: %d.", sent)
            finally:
                self._sending_kept.release()

    def _deliver(self, statement: bytes) -> None:
        self._ask(self._failover(lambda one: one.report(statement)), STATEMENT_SECONDS)

    def _failover(
        self, ask: Callable[[HttpGrantSource], _Reply]
    ) -> Failover[HttpGrantSource, _Reply]:
        self._follow_file()
        return Failover(self._sources, ask)

    def _ask(
        self, failover: Failover[HttpGrantSource, _Reply], seconds: float, is_request: bool = False
    ) -> tuple[HttpGrantSource, _Reply]:
        if (found := failover.first_reply(seconds)) is None:
            failures = failover.failures
            hung = [each.url for each in failover.peers if each not in failures]
            late = [SilenceError(f"The broker at {url} did not answer in time.") for url in hung]
            error = _most_telling([*failures.values(), *late], is_request)
            self._has_made_contact |= type(error) is OutageError
            raise error
        self._has_made_contact = True
        self._sources = sorted(self._sources, key=lambda each: each is not found[0])
        return found

    def _sources_of(self, license: License) -> list[HttpGrantSource]:
        """In an order of its own, which spreads a customer's enclaves among the brokers."""
        sources = [HttpGrantSource(broker) for broker in license.brokers_at(self._url)]
        random.SystemRandom().shuffle(sources)
        return sources

    def _follow_file(self) -> None:
        """Take the brokers of a renewed licence that has replaced the file."""
        try:
            status = self._path.stat()
        except OSError:
            return
        version = status.st_ino, status.st_size, status.st_ctime_ns
        if version == self._file_version:
            return
        self._file_version = version
        try:
            license = read_license(self._path)
            if not license.supersedes(self._license):
                raise GrantError(f"{self._path} is now another licence, or an older one.")
            brokers = license.brokers_at(self._url)
            if brokers and brokers != self._license.brokers_at(self._url):
                self._sources = self._sources_of(license)
                _log.info("The brokers are now %s.", ", ".join(each.url for each in brokers))
            self._license = license
        except SemiOpenError as error:
            _log.warning("%s The brokers stay as they were.", error.message)


def _may_be_own_fault(checks: set[int]) -> bool:
    """One broker may lack the licence, the keys, the right time or the chip maker's certificates.

    Without the first two it cannot repeat a stored answer, so its other checks mean nothing.
    """
    lacks_records = bool(checks & {Check.LICENSE, Check.PACKAGE})
    return lacks_records or checks <= {Check.NONCE, Check.AUTHENTICITY}


def _most_telling(errors: list[SemiOpenError], is_request: bool) -> SemiOpenError:
    """What to make of it when every broker has failed."""
    refusals = [each for each in errors if isinstance(each, RefusalError)]
    refusals.sort(key=lambda each: len(each.failures))
    for error in errors:  # The enclave can mend these itself, with a new request.
        if is_stale(error) or (is_request and isinstance(error, ProtocolError)):
            return error
    refusing = [*refusals, *(each for each in errors if isinstance(each, ProtocolError))]
    said = " ".join(sorted({each.message for each in errors}))
    hint = next((each.hint for each in errors if each.hint), None)
    kinds = {type(each) for each in errors}
    if StatementRefusedError in kinds:
        return (StatementRefusedError if len(kinds) == 1 else PartlyRefusedError)(said, hint)
    # A broker that is down might not refuse, so its return is worth waiting for.
    if OutageError in kinds or (SilenceError in kinds and refusing):
        return OutageError(said, hint)
    if refusing:
        return refusing[0]
    return (SilenceError if SilenceError in kinds else GrantError)(said, hint)
