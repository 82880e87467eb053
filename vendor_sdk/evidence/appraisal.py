"""The result of checking one piece of evidence."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Appraisal:
    """An appraisal holds what a piece of evidence says, and any reasons not to rely on it.

    No fact is proven unless `ok` is true. A fact is None, or empty, if this kind of evidence does
    not have it or it could not be read.

    Attributes:
        tee: The evidence is of this kind, `sev-snp` or `tdx`.
        measurement: This is the digest of what the VM booted, in hex and as a licence lists it.
            For TDX it has the form `MRTD:RTMR0:RTMR1:RTMR2`.
        report_data: The VM asked the hardware to sign these 64 bytes, given in hex.
        chip_id: This identifies the processor, in hex. For TDX it is the PPID.
        product: The product is `Milan`, `Genoa`, `Turin` or `TDX`.
        reported_tcb: This gives the security level of each part of the platform's firmware.
        launch_tcb: This gives those levels as they were when the VM started.
        vmpl: An SEV-SNP report was asked for at this privilege level, of which 0 is the highest.
        rtmrs: These are a TDX guest's four runtime measurement registers, in hex.
        tdx_status: This is Intel's rating of the platform's firmware, such as `UpToDate`.
        advisories: These are the ids of Intel's security advisories that apply to the platform.
        failures: Each of these sentences names a check that the evidence failed.
        variant: This is the CPUID of an AMD processor, in hex, or the TDX module's major version.
        mitigation_bits: These bits of an SEV-SNP report's mitigation vector are set. Each stands
            for a fix that AMD's firmware has verified.
        launch_mitigation_bits: These were set when the VM started.
        platform_bits: These bits of an SEV-SNP report's `platform_info` are set.
    """

    tee: str
    measurement: str | None = None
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
    variant: str | None = None
    mitigation_bits: list[int] | None = None
    launch_mitigation_bits: list[int] | None = None
    platform_bits: list[int] | None = None

    @property
    def ok(self) -> bool:
        """This is true if the evidence passed every check."""
        return not self.failures
