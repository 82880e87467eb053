"""Fetching what a report's chain lacks from AMD's Key Distribution Service."""

from collections.abc import Sequence

from semiopen.formats.tee.hardware_policy import split_tcb
from semiopen.formats.tee.snp_report import VCEK, SnpReport, product_of_cpu
from semiopen.vendor_sdk.evidence.downloader import Downloader
from semiopen.vendor_sdk.evidence.snp.certificates import Certificate, load_certificates
from semiopen.vendor_sdk.evidence.snp.chain import find_authorities

_QUERY_NAMES = {
    "fmc": "fmcSPL",
    "bootloader": "blSPL",
    "tee": "teeSPL",
    "snp": "snpSPL",
    "microcode": "ucodeSPL",
}


def possible_products(report: SnpReport) -> list[str]:
    if report.cpu is None:  # Version 2 names no CPU, but only Turin's ids are 8 bytes long.
        is_short = any(report.chip_id) and not any(report.chip_id[8:])
        return ["Turin"] if is_short else ["Milan", "Genoa"]
    product = product_of_cpu(*report.cpu)
    return [product] if product else []


def download_missing(
    downloader: Downloader,
    deadline: float,
    report: SnpReport,
    product: str,
    at_hand: Sequence[Certificate],
    now: int,
) -> list[Certificate]:
    base = f"{downloader.services.amd}/{report.signer.lower()}/v1/{product}"
    authorities = [a for a in find_authorities(at_hand, report.signer) if a.product == product]
    has_leaf = any(
        leaf.is_current(now) and leaf.signed(report) and authority.intermediate.issued(leaf)
        for leaf in at_hand
        if leaf.chip_id == report.chip_id
        for authority in authorities
    )
    urls = [] if authorities else [f"{base}/cert_chain"]
    # AMD gives a VLEK only to its cloud, and a VCEK only to one who knows the chip's id.
    if report.signer == VCEK and any(report.chip_id) and not has_leaf:
        chip = report.chip_id[:8] if product == "Turin" else report.chip_id
        levels = split_tcb(product, report.reported_tcb).items()
        query = "&".join(f"{_QUERY_NAMES[part]}={level}" for part, level in levels)
        urls.append(f"{base}/{chip.hex()}?{query}")
    return [
        certificate
        for url in urls
        for certificate in load_certificates(downloader.get(url, deadline).body, "AMD's answer")
    ]
