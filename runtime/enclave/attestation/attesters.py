"""Proof of where the enclave runs."""

from typing import Protocol

from semiopen.formats.licensing.key_release import SIMULATED, Evidence


class Attester(Protocol):
    tee: str

    def attest(self, report_data: bytes) -> Evidence:
        """Evidence that binds 64 bytes. Only the enclave picks them, never a caller."""


class SimulatedAttester:
    """Proves nothing: anyone can forge this, so a grant to it discloses the sealed weights."""

    tee = SIMULATED

    def attest(self, report_data: bytes) -> Evidence:
        return Evidence(tee=SIMULATED, report=report_data)
