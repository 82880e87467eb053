"""The checks on an SEV-SNP report, given every certificate at hand."""

from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.formats.tee.hardware_policy import SEV_SNP, split_tcb
from semiopen.formats.tee.snp_report import VCEK, SnpReport, product_of_cpu
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.snp.certificates import Certificate, RevocationList
from semiopen.vendor_sdk.evidence.snp.chain import Authority, date_failures, find_authorities


@dataclass(frozen=True)
class Endorsement:
    """The best case that the certificates make for a report. It is genuine if nothing failed."""

    failures: list[str]
    leaf: Certificate | None = None
    authority: Authority | None = None


def endorse(
    report: SnpReport,
    certificates: Sequence[Certificate],
    crls: Sequence[RevocationList],
    now: int,
) -> Endorsement:
    leaves = [each for each in certificates if _is_for_chip(each, report)]
    if not leaves:
        whose = " for this chip" if report.signer == VCEK else ""
        return Endorsement([f"No {report.signer} certificate{whose} is at hand."])
    signers = [leaf for leaf in leaves if leaf.signed(report)]
    if not signers:
        return Endorsement(
            [
                f"The report's signature matches no {report.signer} at hand: the report was "
                "changed, or the certificate is for another TCB."
            ]
        )
    authorities = find_authorities(certificates, report.signer)
    endorsements = [
        Endorsement(
            authority.failures(crls, now) + _leaf_failures(leaf, report, authority.product, now),
            leaf,
            authority,
        )
        for leaf in signers
        for authority in authorities
        if authority.intermediate.issued(leaf)
    ]
    if not endorsements:
        return Endorsement(
            [f"No chain at hand leads from the {report.signer} to a pinned AMD root."], signers[0]
        )
    return min(endorsements, key=lambda endorsement: len(endorsement.failures))


def appraise_report(report: SnpReport, endorsement: Endorsement) -> Appraisal:
    failures = list(endorsement.failures)
    if report.allows_debug:
        failures.append("The guest's policy allows debugging, which lets the host read its memory.")
    if report.allows_migration:
        failures.append("The guest's policy allows a migration agent, which can export its memory.")
    product = endorsement.authority.product if endorsement.authority else None
    return Appraisal(
        tee=SEV_SNP,
        measurement=report.measurement.hex(),
        report_data=report.report_data.hex(),
        chip_id=report.chip_id.hex(),
        product=product,
        reported_tcb=split_tcb(product, report.reported_tcb) if product else None,
        launch_tcb=split_tcb(product, report.launch_tcb) if product else None,
        vmpl=report.vmpl,
        failures=failures,
        variant=report.cpuid,
        mitigation_bits=report.mitigation_bits,
        launch_mitigation_bits=report.launch_mitigation_bits,
        platform_bits=report.platform_bits,
    )


def _is_for_chip(certificate: Certificate, report: SnpReport) -> bool:
    if certificate.name != f"SEV-{report.signer}":
        return False
    # A VLEK belongs to a cloud, not a chip, and a masked id leaves only the signature to go by.
    names_its_chip = report.signer == VCEK and any(report.chip_id)
    return not names_its_chip or certificate.chip_id == report.chip_id


def _leaf_failures(leaf: Certificate, report: SnpReport, product: str, now: int) -> list[str]:
    failures = date_failures(leaf, now)
    if report.cpu is not None and product_of_cpu(*report.cpu) != product:
        family, model = report.cpu
        failures.append(
            f"The report's CPU (family {family:#x}, model {model:#x}) is not a {product}, "
            "whose root certified it."
        )
    # Otherwise a key taken from old firmware could sign a claim to be new firmware.
    for part, level in split_tcb(product, report.reported_tcb).items():
        if leaf.level(part) != level:
            failures.append(
                f"The report claims {part}={level}, but its {report.signer} certifies "
                f"{leaf.level(part)}."
            )
    return failures
