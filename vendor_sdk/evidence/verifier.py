"""Appraising the evidence that enclaves send."""

from pathlib import Path

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.collateral_folder import CollateralFolder
from semiopen.vendor_sdk.evidence.downloader import Downloader, Services
from semiopen.vendor_sdk.evidence.kinds import KINDS, unknown_kind
from semiopen.vendor_sdk.evidence.tee_kind import Supplies


class EvidenceVerifier:
    """Safe to share between threads. Keep one, since it remembers a service's call for a pause."""

    def __init__(
        self, folder: Path, *, download: bool = True, services: Services | None = None
    ) -> None:
        downloader = Downloader(services or Services()) if download else None
        self.supplies = Supplies(CollateralFolder(folder), downloader)

    def appraise(self, evidence: Evidence, now: int) -> Appraisal:
        """Checks authenticity, debug and migration. Bad evidence gives failures, never an error."""
        try:
            if kind := KINDS.get(evidence.tee):
                return kind.appraise(evidence, self.supplies, now)
            failure = unknown_kind(evidence.tee)
        except SemiOpenError as error:
            failure = str(error)
        except OSError as error:
            failure = f"The vendor's certificate folder cannot be read: {error.strerror}."
        return Appraisal(evidence.tee, failures=[failure])
