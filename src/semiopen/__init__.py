"""Ship an LLM on-premises with its bottom layers sealed and the rest open.

    import semiopen

    semiopen.pack("HuggingFaceTB/SmolLM2-135M-Instruct", "package", epsilon=0.05)
    model = semiopen.SemiOpenModel.from_pretrained("package")

The names in `__all__` are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from semiopen.formats.errors import (
        DataError,
        EnclaveError,
        FormatError,
        GrantError,
        IntegrityError,
        KeyStoreError,
        LicenseError,
        MissingKeyError,
        NewerFormatError,
        ProtocolError,
        RecoveryError,
        SealedError,
        SemiOpenError,
        SemiOpenWarning,
        SignerError,
        SourceError,
        UnsupportedModelError,
        WrongPackageError,
    )
    from semiopen.formats.manifest import Manifest, NoDepthError, Selection
    from semiopen.formats.release import RefusalError
    from semiopen.runtime.chat import Chat
    from semiopen.runtime.doctor import Diagnosis, Finding, doctor
    from semiopen.runtime.enclave.standalone import serve_enclave
    from semiopen.runtime.machine import collect_evidence
    from semiopen.runtime.model import SemiOpenModel
    from semiopen.runtime.remote_enclave import enclave_status
    from semiopen.runtime.resealing import ResealResult, reseal
    from semiopen.runtime.verification import Verification, inspect, verify
    from semiopen.vendor_sdk.audit.auditing import audit, study
    from semiopen.vendor_sdk.audit.results import AuditReport
    from semiopen.vendor_sdk.bundle import BundleResult, bundle_enclave
    from semiopen.vendor_sdk.evidence import Appraisal, verify_evidence
    from semiopen.vendor_sdk.keys.store import KeyStore
    from semiopen.vendor_sdk.listing import Listing, list_packages
    from semiopen.vendor_sdk.packing import PackResult, pack
    from semiopen.vendor_sdk.planning import PackPlan, plan_pack
    from semiopen.vendor_sdk.push import PushResult, push
    from semiopen.vendor_sdk.rekeying import RekeyResult, rekey
    from semiopen.vendor_sdk.release.accounts import LicenseState
    from semiopen.vendor_sdk.release.broker import serve_broker
    from semiopen.vendor_sdk.release.licensing import GrantRecord, Licensing
    from semiopen.vendor_sdk.resigning import SignResult, sign
    from semiopen.vendor_sdk.solid.selection import select

__all__ = [
    "Appraisal",
    "AuditReport",
    "BundleResult",
    "Chat",
    "DataError",
    "Diagnosis",
    "EnclaveError",
    "Finding",
    "FormatError",
    "GrantError",
    "GrantRecord",
    "IntegrityError",
    "KeyStore",
    "KeyStoreError",
    "LicenseError",
    "LicenseState",
    "Licensing",
    "Listing",
    "Manifest",
    "MissingKeyError",
    "NewerFormatError",
    "NoDepthError",
    "PackPlan",
    "PackResult",
    "ProtocolError",
    "PushResult",
    "RecoveryError",
    "RefusalError",
    "RekeyResult",
    "ResealResult",
    "SealedError",
    "Selection",
    "SemiOpenError",
    "SemiOpenModel",
    "SemiOpenWarning",
    "SignResult",
    "SignerError",
    "SourceError",
    "UnsupportedModelError",
    "Verification",
    "WrongPackageError",
    "audit",
    "bundle_enclave",
    "collect_evidence",
    "doctor",
    "enclave_status",
    "inspect",
    "list_packages",
    "pack",
    "plan_pack",
    "push",
    "rekey",
    "reseal",
    "select",
    "serve_broker",
    "serve_enclave",
    "sign",
    "study",
    "verify",
    "verify_evidence",
]

# Imported on first use, so that the command line and the enclave load only what they need.
# A name that is not listed here is an error class.
_MODULES = {
    "Manifest": "formats.manifest",
    "NoDepthError": "formats.manifest",
    "Selection": "formats.manifest",
    "RefusalError": "formats.release",
    "Chat": "runtime.chat",
    "serve_enclave": "runtime.enclave.standalone",
    "collect_evidence": "runtime.machine",
    "SemiOpenModel": "runtime.model",
    "enclave_status": "runtime.remote_enclave",
    "Verification": "runtime.verification",
    "inspect": "runtime.verification",
    "verify": "runtime.verification",
    "audit": "vendor_sdk.audit.auditing",
    "study": "vendor_sdk.audit.auditing",
    "AuditReport": "vendor_sdk.audit.results",
    "BundleResult": "vendor_sdk.bundle",
    "bundle_enclave": "vendor_sdk.bundle",
    "Appraisal": "vendor_sdk.evidence",
    "verify_evidence": "vendor_sdk.evidence",
    "KeyStore": "vendor_sdk.keys.store",
    "PackResult": "vendor_sdk.packing",
    "pack": "vendor_sdk.packing",
    "PackPlan": "vendor_sdk.planning",
    "plan_pack": "vendor_sdk.planning",
    "PushResult": "vendor_sdk.push",
    "push": "vendor_sdk.push",
    "LicenseState": "vendor_sdk.release.accounts",
    "serve_broker": "vendor_sdk.release.broker",
    "GrantRecord": "vendor_sdk.release.licensing",
    "Licensing": "vendor_sdk.release.licensing",
    "select": "vendor_sdk.solid.selection",
    "Diagnosis": "runtime.doctor",
    "Finding": "runtime.doctor",
    "doctor": "runtime.doctor",
    "ResealResult": "runtime.resealing",
    "reseal": "runtime.resealing",
    "Listing": "vendor_sdk.listing",
    "list_packages": "vendor_sdk.listing",
    "RekeyResult": "vendor_sdk.rekeying",
    "rekey": "vendor_sdk.rekeying",
    "SignResult": "vendor_sdk.resigning",
    "sign": "vendor_sdk.resigning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'semiopen' has no attribute {name!r}")
        module = importlib.import_module(f"semiopen.{_MODULES.get(name, 'formats.errors')}")
        return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
