"""Gathers the certificates or collateral that a piece of evidence needs, and appraises it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.hardware import SEV_SNP, TDX
from semiopen.formats.release import Evidence
from semiopen.formats.snp_report import SnpReport, parse_certificate_table
from semiopen.vendor_sdk.evidence._amd_certificates import (
    Certificate,
    RevocationList,
    load_certificates,
)
from semiopen.vendor_sdk.evidence._amd_service import download_missing, possible_products
from semiopen.vendor_sdk.evidence._appraisal import Appraisal
from semiopen.vendor_sdk.evidence._download import Downloader, Services
from semiopen.vendor_sdk.evidence._folder import Folder
from semiopen.vendor_sdk.evidence._intel_service import download_collateral
from semiopen.vendor_sdk.evidence._snp import Endorsement, appraise_report, endorse
from semiopen.vendor_sdk.evidence._tdx import Quote

_MAX_HOST_CERTIFICATES = 16  # Each may cost a signature check.


class EvidenceVerifier:
    """Safe to share between threads. Keep one, since it remembers a service's call for a pause."""

    def __init__(
        self, folder: Path, *, download: bool = True, _services: Services | None = None
    ) -> None:
        self._folder = Folder(folder)
        self._downloader = Downloader(_services or Services()) if download else None

    def appraise(self, evidence: Evidence, now: int) -> Appraisal:
        """Checks authenticity, debug and migration. Bad evidence gives failures, never an error."""
        try:
            if evidence.tee == SEV_SNP:
                report = SnpReport.parse(evidence.report)
                from_host, notes = _host_certificates(evidence.certificates)
                return appraise_report(report, self.endorse(report, from_host, [], now, notes))
            if evidence.tee == TDX:
                return self.appraise_quote(Quote(evidence.report), now)
            failure = f"Evidence of the kind {evidence.tee} proves nothing about hardware."
        except SemiOpenError as error:
            failure = str(error)
        except OSError as error:
            failure = f"The vendor's certificate folder cannot be read: {error.strerror}."
        return Appraisal(evidence.tee, failures=[failure])

    def endorse(
        self,
        report: SnpReport,
        offered: Sequence[Certificate],
        more_crls: Sequence[RevocationList],
        now: int,
        notes: Sequence[str] = (),
    ) -> Endorsement:
        """`notes` tell of certificates that were passed over, which matters only on failure."""
        stored, unreadable = self._folder.certificates()
        at_hand, causes = [*offered, *stored], [*notes, *unreadable]
        crls = [*more_crls, *self._folder.revocation_lists()]
        endorsement = endorse(report, at_hand, crls, now)
        if endorsement.failures and self._downloader is not None:
            deadline = self._downloader.new_deadline()
            for product in possible_products(report):
                try:
                    at_hand += download_missing(
                        self._downloader, deadline, report, product, at_hand, now
                    )
                except SemiOpenError as error:
                    causes.append(error.message)
                    continue
                endorsement = endorse(report, at_hand, crls, now)
                if not endorsement.failures:
                    self._keep(endorsement)
                    break
        if not endorsement.failures:
            return endorsement
        failures = list(dict.fromkeys(endorsement.failures + causes))
        return dataclasses.replace(endorsement, failures=failures)

    def appraise_quote(self, quote: Quote, now: int) -> Appraisal:
        """Takes no collateral from the host, which would pick the issue that suits it best."""
        stored = self._folder.collateral(quote.fmspc)
        if stored is None:
            appraisal = quote.refuse(f"No Intel collateral for FMSPC {quote.fmspc} is at hand.")
        else:
            appraisal = quote.appraise(stored, now)
        if appraisal.ok or self._downloader is None:
            return appraisal
        try:
            fresh = download_collateral(self._downloader, quote.fmspc, quote.ca)
        except SemiOpenError as error:
            return dataclasses.replace(appraisal, failures=[*appraisal.failures, error.message])
        appraisal = quote.appraise(fresh, now)
        if appraisal.ok:
            self._folder.keep_collateral(quote.fmspc, fresh)
        return appraisal

    def _keep(self, endorsement: Endorsement) -> None:
        """Only what proved a report genuine, so that forgeries cannot fill the folder."""
        leaf, authority = endorsement.leaf, endorsement.authority
        if leaf is not None and authority is not None:
            self._folder.keep_certificates([authority.root, authority.intermediate, leaf])


def _host_certificates(table: bytes) -> tuple[list[Certificate], list[str]]:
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
