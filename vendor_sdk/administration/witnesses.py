"""Asking a root's other brokers what they have, since the builder's own record may be outdated."""

import secrets

from semiopen.formats.errors import LicenseError, SemiOpenError
from semiopen.formats.signing import Signer
from semiopen.vendor_sdk.administration.channel import Channel
from semiopen.vendor_sdk.administration.messages import Survey, Task
from semiopen.vendor_sdk.administration.pins import KnownBroker
from semiopen.vendor_sdk.ledger.ledger import Ledger


class Witnesses:
    """Each is asked once at most. `silent` spans the whole command, so none is awaited twice."""

    def __init__(self, root: Signer, brokers: list[KnownBroker], silent: set[KnownBroker]) -> None:
        self.brokers, self._root, self._silent = brokers, root, silent
        self.surveys: dict[KnownBroker, Survey] = {}

    def survey(self, broker: KnownBroker) -> Survey | None:
        if broker not in self.surveys and broker not in self._silent:
            try:
                channel = Channel(broker.url, broker.fingerprint, broker.certificate)
                self.surveys[broker] = channel.survey(self._root)
            except SemiOpenError:
                self._silent.add(broker)
        return self.surveys.get(broker)

    def require_one_database(self, broker: KnownBroker, channel: Channel, own: Ledger) -> None:
        """A restored copy of a ledger has its id, but what is written to one misses the other.

        Call this before any `survey`, which must be later than the marker.
        """
        sharers = [each for each in self.brokers if each.ledger == broker.ledger]
        if not sharers and own.id != broker.ledger:
            return
        marker = secrets.token_hex(16)
        channel.ask(self._root, broker.ledger, Task(marker=marker))
        if own.id == broker.ledger:  # Then each sharer's own sync compares it with the builder.
            with own.reading() as books:
                if books.marker(broker.root) == marker:
                    return
            raise LicenseError(
                f"The ledger in {own.where} has the id of the broker's, but is another database.",
                "One of them is only a copy. Give the builder and the broker the same "
                "SEMIOPEN_LEDGER.",
            )
        for other in sharers:
            survey = self.survey(other)
            if survey and survey.ledger == broker.ledger and survey.marker != marker:
                raise LicenseError(
                    f"The brokers at {broker.url} and {other.url} have two databases with one id, "
                    "so a licence that they both hold is open in both.",
                    "One of them is only a copy. Give them the same SEMIOPEN_LEDGER, or stop one "
                    "and forget it.",
                )
