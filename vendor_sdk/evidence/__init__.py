"""Appraising SEV-SNP and TDX evidence at the vendor. docs/attestation.md lists the checks."""

from semiopen.vendor_sdk.evidence._appraisal import Appraisal
from semiopen.vendor_sdk.evidence._files import verify_evidence
from semiopen.vendor_sdk.evidence._policy import PolicyFailures, policy_failures
from semiopen.vendor_sdk.evidence._policy_input import build_policy
from semiopen.vendor_sdk.evidence._verifier import EvidenceVerifier

__all__ = [
    "Appraisal",
    "EvidenceVerifier",
    "PolicyFailures",
    "build_policy",
    "policy_failures",
    "verify_evidence",
]
