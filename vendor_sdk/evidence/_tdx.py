"""The checks on a TDX quote. dcap-qvl checks signatures, up to the Intel root built into it."""

import dataclasses
import json
from typing import Any

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.hardware import TDX, TDX_PRODUCT, split_tcb
from semiopen.vendor_sdk.evidence._appraisal import Appraisal

_DEBUG = 1 << 0
_MIGRATABLE = 1 << 29


class Quote:
    """A parsed, unauthenticated TDX quote."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        try:
            parsed = _dcap_qvl().parse_quote(data)
            # dcap-qvl would verify an SGX enclave's quote just as gladly.
            if not parsed.is_tdx():
                raise FormatError("The quote comes from an SGX enclave, not from a TDX guest.")
            self.fmspc: str = parsed.fmspc()
            self.ca: str = parsed.ca()
        except ValueError as error:
            raise FormatError(f"The TDX quote is malformed: {_reason(error)}.") from None
        self._body = parsed.report

    def appraise(self, collateral: bytes, now: int) -> Appraisal:
        """The TCB status is a fact here. Whether it is good enough is for a policy to say."""
        library = _dcap_qvl()
        try:
            parsed = library.QuoteCollateralV3.from_json(
                collateral.decode(json.detect_encoding(collateral))
            )
        except ValueError as error:
            return self.refuse(f"The collateral is malformed: {_reason(error)}.")
        try:
            verified = library.verify(self._data, parsed, now)
        except (ValueError, OverflowError) as error:
            return self.refuse(f"The quote does not verify: {_reason(error)}.")
        revoked = ["Intel has revoked this platform's TCB."] if verified.status == "Revoked" else []
        return dataclasses.replace(
            self.refuse(*revoked),
            chip_id=verified.ppid.hex(),
            tdx_status=verified.status,
            advisories=list(verified.advisory_ids),
        )

    def refuse(self, *reasons: str) -> Appraisal:
        """What the quote claims, with `reasons` ahead of the faults that it shows by itself."""
        body, failures = self._body, list(reasons)
        attributes = int.from_bytes(body.td_attributes, "little")
        if attributes & _DEBUG:
            failures.append("The TD allows debugging, which lets the host read its memory.")
        if attributes & _MIGRATABLE:
            failures.append("The TD allows migration, which can export its memory.")
        rtmrs = [each.hex() for each in (body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3)]
        tcb = split_tcb(TDX_PRODUCT, body.tee_tcb_svn)
        return Appraisal(
            tee=TDX,
            measurement=":".join([body.mr_td.hex(), *rtmrs[:3]]),
            report_data=body.report_data.hex(),
            product=TDX_PRODUCT,
            reported_tcb=tcb,
            launch_tcb=tcb,
            rtmrs=rtmrs,
            failures=failures,
        )


def _dcap_qvl() -> Any:
    try:
        import dcap_qvl  # type: ignore[import-untyped]
    except ImportError:
        raise SemiOpenError(
            "Checking a TDX quote needs dcap-qvl.", "Run: pip install 'semiopen[tdx]'"
        ) from None
    return dcap_qvl


def _reason(error: Exception) -> str:
    text = " ".join(str(error).partition("Stack backtrace:")[0].split())
    return text.removeprefix("Verification failed: ").rstrip(".")[:200]
