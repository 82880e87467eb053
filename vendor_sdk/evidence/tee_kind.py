"""What the verifying side needs of each kind of TEE."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, read_capped, user_path
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import CHIP_ID_DIGITS, HardwarePolicy
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.collateral_folder import MAX_FILE_BYTES, CollateralFolder
from semiopen.vendor_sdk.evidence.downloader import Downloader


@dataclass(frozen=True)
class Supplies:
    """Where a kind finds the certificates or collateral that the evidence came without."""

    folder: CollateralFolder
    downloader: Downloader | None


@dataclass(frozen=True)
class EvidenceFiles:
    """The files that a user named to `verify_evidence`."""

    evidence: StrPath
    cert: StrPath | None
    chain: StrPath | None
    crl: StrPath | None
    collateral: StrPath | None


class TeeKind(ABC):
    name: str  # As evidence and licences give it.
    measurement_pattern: str
    measurement_form: str  # The pattern in words.

    @abstractmethod
    def appraise(self, evidence: Evidence, supplies: Supplies, now: int) -> Appraisal:
        """Check the authenticity, debug and migration of what an enclave sent. May raise."""

    @abstractmethod
    def recognises(self, data: bytes) -> bool:
        """Whether a file's bytes are meant as this kind's evidence, however damaged."""

    @abstractmethod
    def appraise_file(
        self, evidence: Evidence, files: EvidenceFiles, supplies: Supplies | None, now: int
    ) -> Appraisal:
        """Check the same of evidence from a file. Only a file that cannot be used raises."""

    @abstractmethod
    def policy_failures(self, appraisal: Appraisal, policy: HardwarePolicy) -> list[str]:
        """Apply the terms that only this kind has. An unknown fact never passes."""

    def baseline_failures(self, appraisal: Appraisal) -> list[str]:
        """Apply the terms that hold where no policy is given."""
        return []

    def is_measurement(self, value: str) -> bool:
        return bool(re.fullmatch(self.measurement_pattern, value))

    def parse_chip_id(self, digits: str) -> str | None:
        """Return the id as evidence gives it, or None if it is not one of this kind."""
        return digits if re.fullmatch(f"[0-9a-f]{{{CHIP_ID_DIGITS[self.name]}}}", digits) else None


def read_named(path: StrPath) -> bytes:
    try:
        return read_capped(user_path(path), MAX_FILE_BYTES)
    except OSError as error:
        raise SemiOpenError(f"{path} cannot be read: {error.strerror}.") from None
