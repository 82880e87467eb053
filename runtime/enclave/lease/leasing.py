"""Getting the first lease, renewing it ahead of time, and handing back what is left."""

import hashlib
import logging
import random
import threading

from semiopen.formats.errors import (
    FormatError,
    GrantError,
    LicenseError,
    OutageError,
    ProtocolError,
    SemiOpenError,
)
from semiopen.formats.licensing.key_release import (
    Check,
    RefusalError,
    SignedGrant,
    Statement,
    Usage,
)
from semiopen.runtime.enclave.lease.grant_sources import GrantSource, is_stale
from semiopen.runtime.enclave.lease.key_request import Identity, KeyRequest, ReleasedKey
from semiopen.runtime.enclave.lease.meter import OUTAGE_SECONDS, Meter, steady_clock

_log = logging.getLogger("semiopen.enclave")

_MAX_PAUSE_SECONDS = 60.0
_FIRST_RETRIES = 4
_FIRST_PAUSE_SECONDS = 0.5
_PATIENT_PAUSE_SECONDS = 15.0


class Leasing:
    def __init__(self, identity: Identity, source: GrantSource) -> None:
        self._identity = identity
        self._source = source
        self._pending: KeyRequest | None = None
        self._challenge = b""
        self._asked_at = 0.0
        self._has_asked = False
        self._key_sha256: bytes | None = None
        self.meter = Meter(can_wait=not source.is_manual)
        self.granted: SignedGrant | None = None

    def start(self, *, is_patient: bool = False) -> bytes:
        """Get the first grant and keep it renewed. Returns the content key.

        One that `is_patient` asks until it is granted or stopped, whatever goes wrong.
        """
        released = self._first_grant(is_patient)
        if self.meter.has_ended:
            raise LicenseError("The grant came too late: its lease has ended.", "Start again.")
        if (lease := released.grant.lease) is not None:
            longest_pause = min(_MAX_PAUSE_SECONDS, lease.lease_seconds / 16)
            threading.Thread(target=self._renew, args=(longest_pause,), daemon=True).start()
        return released.key

    def stop(self) -> None:
        """Hand back what is left. It is safe to repeat, since the ledger takes a statement once."""
        used = self.meter.close()
        if self._identity.license is None or not self._has_asked:
            return
        license_id = self._identity.license.terms.license_id
        usage = self._identity.key.sign(Usage(license_id=license_id, used_tokens=used))
        try:
            self._source.report(Statement(license_id=license_id, usage=usage).to_bytes(indent=1))
        except (SemiOpenError, OSError) as error:
            _log.warning("The lease's unused tokens have not been returned. %s", error)

    def _first_grant(self, is_patient: bool) -> ReleasedKey:
        license = self._identity.license
        retries = _FIRST_RETRIES if license else 0
        new_nonces = max(1, len(license.terms.brokers)) if license else 0
        give_up, said = steady_clock() + OUTAGE_SECONDS, ""
        while True:
            pause = _FIRST_PAUSE_SECONDS
            if is_patient and license and not self._source.is_manual:
                # A lease counts from when it was first asked for, so an old request would get none.
                oldest = max(OUTAGE_SECONDS, license.terms.lease_seconds / 2)
                if steady_clock() - self._asked_at >= oldest:
                    self._pending = None
            try:
                return self._ask()
            except SemiOpenError as error:
                if self.meter.has_ended:
                    raise
                may_repeat = self._has_asked and not isinstance(error, LicenseError | ProtocolError)
                is_brief = isinstance(error, OutageError) and steady_clock() < give_up
                if self._source.is_manual and may_repeat:
                    _log.warning("%s", error)  # A wrong answer must not cost a request of days.
                elif new_nonces and is_stale(error):
                    new_nonces -= 1
                elif retries and may_repeat and not isinstance(error, RefusalError | OutageError):
                    retries -= 1
                elif is_brief or is_patient:
                    if said != error.message:
                        _log.warning("%s The enclave keeps trying.", said := error.message)
                    pause = pause if is_brief else _PATIENT_PAUSE_SECONDS
                else:
                    raise
            self.meter.pause(pause)

    def _renew(self, longest_pause: float) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while self.meter.await_renewal_due():
            if self._source.is_manual and not self.meter.trouble:
                self.meter.note_trouble("A renewal request is waiting for the vendor's answer.")
            try:
                lease = self._ask().grant.lease
            except (SemiOpenError, OSError) as error:
                if self.meter.has_ended:
                    return
                if str(error) != self.meter.trouble:
                    _log.warning("The lease was not renewed. %s", error)
                self.meter.note_trouble(str(error), may_pass=_may_pass(error))
            else:
                if lease is None or lease.tokens:
                    pause = _FIRST_PAUSE_SECONDS
                    continue
            # Also after a lease of no tokens, or a call that none can satisfy would spin this.
            # Uneven, so that the enclaves which one outage has stopped do not come back at once.
            self.meter.pause(min(pause, longest_pause) * random.uniform(0.75, 1))  # noqa: S311
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _ask(self) -> ReleasedKey:
        # A request is repeated unchanged until it is answered, so that the ledger can recognise
        # it, and an answer that was lost on the way costs nothing.
        if self._pending is None:
            # Kept while attestation fails, since an air gap has only so many.
            self._challenge = self._challenge or self._source.challenge()
            self._asked_at = steady_clock()
            try:
                unused, demand = self.meter.open_request()
                self._pending = KeyRequest(self._identity, self._challenge, unused, demand)
            except (FormatError, ProtocolError):
                self._challenge = b""
                raise
            self._challenge = b""
        # In this order, so that `stop` either knows of the request or prevents it.
        self._has_asked = True
        if self.meter.has_ended:
            raise LicenseError("The enclave has stopped.")
        try:
            answer = self._source.exchange(self._pending.request.to_bytes(indent=1))
        except ProtocolError:
            self._pending = None  # An older broker has taken over, and will make a lower offer.
            raise
        try:
            released = self._pending.accept(answer)
        except RefusalError as refusal:
            if any(failure.check == Check.NONCE for failure in refusal.failures):
                self._pending = None
            raise
        self._pending = None
        # A grant key serves all of a root's packages, so only the content key shows that a
        # renewal comes from this one's ledger.
        digest = hashlib.sha256(released.key).digest()
        if self._key_sha256 not in (None, digest):
            raise GrantError("The renewal does not hold this seal's key.")
        self._key_sha256 = digest
        self.granted = released.granted
        if (lease := released.grant.lease) is not None:
            self.meter.credit(lease, self._asked_at)
            _log.info("Lease %d: %d tokens, %d seconds.", lease.number, lease.tokens, lease.seconds)
        return released


def _may_pass(error: Exception) -> bool:
    # A nonce goes stale in a long outage.
    return is_stale(error) or isinstance(error, OutageError | OSError)
