"""The public API. `__init__.py` reads this file, and imports each name on its first use."""

from .formats.errors import (
    DataError as DataError,
    EnclaveError as EnclaveError,
    FormatError as FormatError,
    GrantError as GrantError,
    IntegrityError as IntegrityError,
    KeyStoreError as KeyStoreError,
    LicenseError as LicenseError,
    MissingKeyError as MissingKeyError,
    NewerFormatError as NewerFormatError,
    ProtocolError as ProtocolError,
    RecoveryError as RecoveryError,
    SealedError as SealedError,
    SemiOpenError as SemiOpenError,
    SemiOpenWarning as SemiOpenWarning,
    SignerError as SignerError,
    SourceError as SourceError,
    UnsupportedModelError as UnsupportedModelError,
    WrongPackageError as WrongPackageError,
)
from .formats.licensing.key_release import RefusalError as RefusalError
from .formats.package.manifest import (
    Manifest as Manifest,
    NoDepthError as NoDepthError,
    Selection as Selection,
)
from .runtime.client.remote_enclaves import enclave_status as enclave_status
from .runtime.doctor.examination import doctor as doctor
from .runtime.doctor.findings import Diagnosis as Diagnosis, Finding as Finding
from .runtime.enclave.attestation.machine import collect_evidence as collect_evidence
from .runtime.enclave.entry_points.installed import serve_enclave as serve_enclave
from .runtime.enclave.entry_points.settling import send_statements as send_statements
from .runtime.enclave.lease.statements import Settlement as Settlement
from .runtime.launcher.launching import launch_enclave as launch_enclave
from .runtime.launcher.probing import ProbeResult as ProbeResult, probe_image as probe_image
from .runtime.model.chat import Chat as Chat
from .runtime.model.loading import SemiOpenModel as SemiOpenModel
from .runtime.packages.verification import (
    Verification as Verification,
    inspect as inspect,
    verify as verify,
)
from .runtime.tuning.resealing import ResealResult as ResealResult, reseal as reseal
from .vendor_sdk.administration.administration import Administration as Administration
from .vendor_sdk.administration.pins import KnownBroker as KnownBroker
from .vendor_sdk.administration.placement import LeftOut as LeftOut
from .vendor_sdk.administration.sync import SyncResult as SyncResult
from .vendor_sdk.administration.transfer import (
    ExportResult as ExportResult,
    ImportResult as ImportResult,
)
from .vendor_sdk.audit.auditing import audit as audit, study as study
from .vendor_sdk.audit.results import AuditReport as AuditReport
from .vendor_sdk.broker.serve import serve_broker as serve_broker
from .vendor_sdk.bundle.building import (
    BundleResult as BundleResult,
    bundle_enclave as bundle_enclave,
)
from .vendor_sdk.evidence.appraisal import Appraisal as Appraisal
from .vendor_sdk.evidence.from_file import verify_evidence as verify_evidence
from .vendor_sdk.home.key_store import KeyStore as KeyStore
from .vendor_sdk.home.ledger_move import move_ledger as move_ledger
from .vendor_sdk.home.listing import Listing as Listing, list_packages as list_packages
from .vendor_sdk.home.notices import Notice as Notice
from .vendor_sdk.image.building import ImageResult as ImageResult, build_image as build_image
from .vendor_sdk.ledger.records import (
    GrantRecord as GrantRecord,
    LicenseState as LicenseState,
    LicenseUsage as LicenseUsage,
)
from .vendor_sdk.licensing.licensing import Licensing as Licensing
from .vendor_sdk.marking.marking import MarkResult as MarkResult, mark as mark
from .vendor_sdk.marking.tracing import Match as Match, TraceResult as TraceResult, trace as trace
from .vendor_sdk.packing.pack import PackResult as PackResult, pack as pack
from .vendor_sdk.packing.planning import PackPlan as PackPlan, plan_pack as plan_pack
from .vendor_sdk.packing.rekeying import RekeyResult as RekeyResult, rekey as rekey
from .vendor_sdk.packing.resigning import SignResult as SignResult, sign as sign
from .vendor_sdk.packing.selecting import select as select
from .vendor_sdk.push.push import PushResult as PushResult, push as push

__version__: str
