"""The checks on a TDX quote. dcap-qvl checks signatures, up to the Intel root built into it."""

import dataclasses
import json
from typing import Any

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.tee.hardware_policy import TDX, TDX_PRODUCT
from semiopen.formats.tee.tdx_quote import TdxQuote
from semiopen.vendor_sdk.evidence.appraisal import Appraisal


class QuoteChecker:
    """Holds one well-formed quote, which nothing has authenticated yet."""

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
        self._unverified = TdxQuote.parse(data)

    def appraise(self, collateral: bytes, now: int) -> Appraisal:
        """The TCB status is a fact here. Whether it is good enough is for a policy to say."""
        library = _dcap_qvl()
        try:
            fields = parse_json_object(collateral, "The collateral", is_carried=True)
            parsed = library.QuoteCollateralV3.from_json(json.dumps(fields))
        except FormatError as error:
            return self.refuse(error.message)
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
        quote, failures = self._unverified, list(reasons)
        if quote.allows_debug:
            failures.append("The TD allows debugging, which lets the host read its memory.")
        if quote.allows_migration:
            failures.append("The TD allows migration, which can export its memory.")
        return Appraisal(
            tee=TDX,
            measurement=quote.measurement,
            report_data=quote.report_data.hex(),
            product=TDX_PRODUCT,
            reported_tcb=quote.tcb,
            launch_tcb=quote.tcb,
            rtmrs=[register.hex() for register in quote.rtmrs],
            failures=failures,
            variant=str(quote.tcb["major"]),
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
