"""What a broker does between requests: it checks its health, reads its licences, and warns."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.notices import notices
from semiopen.vendor_sdk.ledger.records import LicenseUsage

_log = logging.getLogger("semiopen.broker")

_DAY = 86_400
_CERTIFICATE_NOTICE = 14 * _DAY  # Later than the 30 days at which ACME clients renew.
_ROUND_SECONDS = 60
_HEALTH_SECONDS = 5


@dataclass(frozen=True)
class Sighting:
    time: float = 0
    usage: list[LicenseUsage] = field(default_factory=list)  # Of licences that are open here.
    expiries: dict[str, int] = field(default_factory=dict)
    grant_key_ends: dict[str, int] = field(default_factory=dict)


class Watch:
    """Its attributes are replaced whole, so any thread may read them."""

    def __init__(
        self, home: Home, granter: Granter, certificate_end: float | None, is_scraped: bool
    ) -> None:
        self._home, self._granter, self._is_scraped = home, granter, is_scraped
        self.certificate_end, self.sighting, self.is_healthy = certificate_end, Sighting(), True
        self._warned_at = float("-inf")
        self._check: Future[bool] | None = None
        self._lock = threading.Lock()

    def check_health(self) -> bool:
        """A check writes to the ledger, so callers share one, and a stuck one counts as failed."""
        with self._lock:
            if (check := self._check) is None or check.done():
                check = self._check = Future()
                threading.Thread(target=self._run_check, args=(check,), daemon=True).start()
        try:
            self.is_healthy = check.result(_HEALTH_SECONDS)
        except TimeoutError:
            _log.error("The health check has taken over %d s.", _HEALTH_SECONDS)
            self.is_healthy = False
        return self.is_healthy

    def _run_check(self, check: Future[bool]) -> None:
        has_passed = False
        try:
            with _logging_failure():
                self._granter.check_health()
                has_passed = True
        finally:
            check.set_result(has_passed)

    def look(self, now: float) -> None:
        """One round. Whatever cannot be read keeps its last value."""
        self.check_health()
        if self._is_scraped:
            with _logging_failure():
                self._read_licenses(now)
        if now - self._warned_at >= _DAY:
            with _logging_failure():
                self._warn(now)
                self._warned_at = now

    def _read_licenses(self, now: float) -> None:
        with self._home.ledger.reading() as books:
            states, usage = books.licenses(), books.usage(int(now))
        expiries = {s.terms.license_id: s.terms.expires for s in states if s.moved_at is None}
        usage = [each for each in usage if each.license_id in expiries]
        self.sighting = Sighting(now, usage, expiries, self._home.keyring.grant_key_ends())

    def _warn(self, now: float) -> None:
        for notice in notices(self._home, now):
            _log.warning("Warning: %s", notice.message)
        if (end := self.certificate_end) is not None and end - now < _CERTIFICATE_NOTICE:
            _log.warning(
                "Warning: The broker's TLS certificate %s on %s. Renew it, and restart the broker.",
                "ends" if now < end else "ended",
                time.strftime("%Y-%m-%d", time.gmtime(end)),
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The first round is over when this starts."""
        stop = threading.Event()

        def keep_looking() -> None:
            while not stop.wait(_ROUND_SECONDS):
                self.look(time.time())

        self.look(time.time())
        threading.Thread(target=keep_looking, daemon=True).start()
        try:
            yield
        finally:
            stop.set()


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except (SemiOpenError, OSError) as error:
        _log.error("%s", error)
