"""The kinds of TEE that can be verified. Evidence of any other kind is refused."""

from semiopen.vendor_sdk.evidence.snp.kind import SevSnp
from semiopen.vendor_sdk.evidence.tdx.kind import Tdx
from semiopen.vendor_sdk.evidence.tee_kind import TeeKind

KINDS: dict[str, TeeKind] = {kind.name: kind for kind in (SevSnp(), Tdx())}


def unknown_kind(tee: str) -> str:
    return f"Evidence of the kind {tee} proves nothing about hardware."
