"""How a licence stands, by its broker's word where that can be had."""

import datetime
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from semiopen.formats.home import statements_folder
from semiopen.formats.licensing.key_release import UNLIMITED, Challenge, Check, Inquiry, Standing
from semiopen.formats.licensing.license import MAX_BROKERS, Broker, License, terms_sha256
from semiopen.formats.protocols import Offer, agree, enclave_release_protocols
from semiopen.runtime.doctor.findings import Notes
from semiopen.runtime.enclave.lease.grant_sources import HttpGrantSource
from semiopen.runtime.enclave.lease.statements import Outbox

_MAX_SKEW_SECONDS = 300
_NOTICE_SECONDS = 7 * 86_400
_CHECK_ADDRESS = "Check the network and the broker's address, or ask the vendor."
_RENEW = "Ask the vendor to renew it."
_REMEDIES: dict[int, str] = {
    Check.LICENSE: "Ask the vendor to export it to this broker.",
    Check.REVOCATION: "Ask the vendor for a new one.",
    Check.EXPIRY: _RENEW,
    Check.ALLOWANCE: "Ask the vendor to top it up. Stopping an enclave returns what it holds.",
    Check.RETIREMENT: "Get the rekeyed package and its licence file from the vendor. "
    "`semiopen reseal` moves fine-tunes to it.",
}


def check_brokers(notes: Notes, license: License, seal_id: str, url: str | None) -> Standing | None:
    """The best word of any. While one broker works, a fault of another stops no load."""
    brokers: list[Broker] = []
    with notes.catching(_CHECK_ADDRESS):
        brokers = license.brokers_at(url)
    apart = [Notes(notes.subject, []) for _ in brokers]
    with ThreadPoolExecutor(MAX_BROKERS) as threads:
        standings = [*threads.map(partial(_check_broker, license, seal_id), brokers, apart)]
    best = min(filter(None, standings), key=lambda each: len(each.failures), default=None)
    for broker, own, standing in zip(brokers, apart, standings, strict=True):
        for finding in own.findings:
            is_covered = best is not None and finding.status == "problem"
            notes.findings.append(replace(finding, status="warning") if is_covered else finding)
        if standing and best and (more := [f for f in standing.failures if f not in best.failures]):
            reasons = " ".join(failure.reason for failure in more)
            notes.warning(f"{broker.url} would refuse the licence. {reasons}", "Tell the vendor.")
    return best


def _check_broker(license: License, seal_id: str, broker: Broker, notes: Notes) -> Standing | None:
    with notes.catching(_CHECK_ADDRESS):
        source = HttpGrantSource(broker)
        challenge = source.challenge()
        offered = Offer.parse(challenge, "The broker's challenge").protocols
        spoken = enclave_release_protocols(license.terms.is_simulated)
        protocol = agree("enclave", spoken, "broker", offered)
        inquiry = Inquiry(
            nonce=Challenge.parse(challenge, "The broker's challenge").nonce,
            license_sha256=terms_sha256(license.envelope),
            seal_id=seal_id,
        )
        reply = source.inquire(license.holder.sign(inquiry).to_bytes())
        standing = Standing.parse(reply, "The broker's reply")
        notes.ok(f"{broker.url} answers, in protocol {protocol}.")
        if abs(skew := time.time() - standing.time) > _MAX_SKEW_SECONDS:
            notes.warning(
                f"This machine's clock is {abs(skew) / 60:,.0f} minutes "
                f"{'ahead of' if skew > 0 else 'behind'} the broker's.",
                "Set the clock. A wrong one can end a lease early, or have a grant refused.",
            )
        return standing
    return None


def check_terms(
    notes: Notes, license: License, standing: Standing | None, has_enclave: bool
) -> None:
    terms = license.terms
    if standing and standing.failures:
        for failure in standing.failures:
            # A running enclave may hold the last of them, and is asked for itself.
            is_leased = has_enclave and failure.check == Check.ALLOWANCE
            note = notes.warning if is_leased else notes.problem
            note(failure.reason, _REMEDIES.get(failure.check, "Ask the vendor."))
        return
    expires = (standing and standing.expires) or terms.expires
    end = f"{datetime.datetime.fromtimestamp(expires, datetime.UTC):%Y-%m-%d %H:%M} UTC"
    if standing is None and expires <= time.time():
        notes.problem(
            f"By its file, the licence expired at {end}.",
            "Ask the vendor to renew it, and for a fresh file.",
        )
        return
    what = f"{terms.customer}'s licence for {terms.name} {terms.version} runs until {end}"
    if standing and standing.tokens == UNLIMITED:
        notes.ok(f"{what}, with unlimited tokens.")
    elif standing and standing.tokens and standing.tokens_left is not None:
        notes.ok(f"{what}, with {standing.tokens_left:,} tokens not yet leased.")
        if standing.tokens_left < standing.tokens / 10:
            notes.warning("Less than a tenth of its tokens is left.", _REMEDIES[Check.ALLOWANCE])
    else:
        notes.ok(f"{what}. Its usage, and any revocation, are known only to the vendor.")
    if expires - time.time() < _NOTICE_SECONDS:
        notes.warning("It expires within a week.", _RENEW)
    if not (terms.broker or has_enclave):
        notes.warning(
            "It names no broker, so loading needs a running enclave.",
            "Run `semiopen enclave serve PACKAGE --license FILE --exchange DIR`.",
        )


def check_statements(notes: Notes, license: License) -> None:
    folder = statements_folder()
    if kept := Outbox(folder, license.terms.license_id).kept():
        notes.warning(
            f"Statements that no broker has taken yet are in {folder}: {len(kept):,}.",
            "`semiopen enclave settle` sends them, and returns their unused tokens.",
        )
