"""Gathering a report's certificates: from the host, then the vendor's folder, then AMD."""

import dataclasses
from collections.abc import Sequence

from cryptography.hazmat.primitives.serialization import Encoding

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.tee.snp_report import SnpReport, parse_certificate_table
from semiopen.vendor_sdk.evidence.collateral_folder import CollateralFolder
from semiopen.vendor_sdk.evidence.snp.amd_service import download_missing, possible_products
from semiopen.vendor_sdk.evidence.snp.certificates import (
    Certificate,
    RevocationList,
    load_certificates,
    load_revocation_list,
)
from semiopen.vendor_sdk.evidence.snp.report_checks import Endorsement, endorse
from semiopen.vendor_sdk.evidence.tee_kind import Supplies

_MAKER = "amd"
_MAX_HOST_CERTIFICATES = 16  # Each may cost a signature check.


def gather_and_endorse(
    report: SnpReport,
    offered: Sequence[Certificate],
    more_crls: Sequence[RevocationList],
    supplies: Supplies,
    now: int,
    notes: Sequence[str] = (),
) -> Endorsement:
    """`notes` tell of certificates that were passed over, which matters only on failure."""
    folder, downloader = supplies.folder, supplies.downloader
    stored, unreadable = _stored_certificates(folder)
    at_hand, causes = [*offered, *stored], [*notes, *unreadable]
    crls = [*more_crls, *_stored_revocation_lists(folder)]
    endorsement = endorse(report, at_hand, crls, now)
    if endorsement.failures and downloader is not None:
        deadline = downloader.new_deadline()
        for product in possible_products(report):
            try:
                at_hand += download_missing(downloader, deadline, report, product, at_hand, now)
            except SemiOpenError as error:
                causes.append(error.message)
                continue
            endorsement = endorse(report, at_hand, crls, now)
            if not endorsement.failures:
                _keep(folder, endorsement)
                break
    if not endorsement.failures:
        return endorsement
    failures = list(dict.fromkeys(endorsement.failures + causes))
    return dataclasses.replace(endorsement, failures=failures)


def host_certificates(table: bytes) -> tuple[list[Certificate], list[str]]:
    """A broken table is only noted: the vendor's own certificates may serve."""
    certificates: list[Certificate] = []
    notes = []
    try:
        entries = parse_certificate_table(table)
    except FormatError as error:
        return [], [error.message]
    for entry in dict.fromkeys(entries):
        try:
            certificates += load_certificates(entry, "An entry in the host's certificate table")
        except FormatError as error:
            notes.append(error.message)
        if len(certificates) >= _MAX_HOST_CERTIFICATES:
            break
    return certificates[:_MAX_HOST_CERTIFICATES], notes


def _stored_certificates(folder: CollateralFolder) -> tuple[list[Certificate], list[str]]:
    """With a note on each unreadable file. One such must not shut out every other chip."""
    certificates, notes = [], []
    for name in folder.names(_MAKER, ".pem", ".der", ".crt", ".cer"):
        what = f"The vendor's file {name}"
        try:
            certificates += load_certificates(folder.read(_MAKER, name), what)
        except FormatError as error:
            notes.append(error.message)
    return certificates, notes


def _stored_revocation_lists(folder: CollateralFolder) -> list[RevocationList]:
    """Raises for an unreadable one, which might be the one that revokes."""
    return [
        load_revocation_list(folder.read(_MAKER, name), f"The vendor's file {name}")
        for name in folder.names(_MAKER, ".crl")
    ]


def _keep(folder: CollateralFolder, endorsement: Endorsement) -> None:
    leaf, authority = endorsement.leaf, endorsement.authority
    if leaf is not None and authority is not None:
        for each in (authority.root, authority.intermediate, leaf):
            name = f"{each.name}-{each.sha256[:16]}.der"
            folder.keep(_MAKER, name, each.parsed.public_bytes(Encoding.DER))
