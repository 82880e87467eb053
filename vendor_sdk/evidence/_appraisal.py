"""The result of checking one piece of evidence."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Appraisal:
    """What the evidence says, and why it cannot be relied on. Unless `ok`, no fact is proven."""

    tee: str
    measurement: str | None = None  # As a licence lists it: for TDX, MRTD:RTMR0:RTMR1:RTMR2.
    report_data: str | None = None
    chip_id: str | None = None
    product: str | None = None
    reported_tcb: dict[str, int] | None = None
    launch_tcb: dict[str, int] | None = None
    vmpl: int | None = None
    rtmrs: list[str] = field(default_factory=list)
    tdx_status: str | None = None
    advisories: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failures
