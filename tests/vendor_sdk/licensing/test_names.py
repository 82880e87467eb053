"""Naming a licence by its id, a prefix or its customer."""

import secrets
import time
import unicodedata

import pytest

import semiopen
from semiopen.formats.licensing.license import read_license
from semiopen.vendor_sdk.home.naming import licenses_named
from semiopen.vendor_sdk.ledger.books import Books
from support.deployment import SIMULATED


@pytest.fixture
def issue_as(office, monkeypatch):
    def issue(prefix, customer):
        license_id = prefix.ljust(32, "0")
        with monkeypatch.context() as patch:
            real, first = secrets.token_hex, iter([license_id])
            patch.setattr(secrets, "token_hex", lambda size: next(first, None) or real(size))
            assert office.issue(customer).license_id == license_id
        return license_id

    return issue


def named(office, name):
    with office.ledger._ledger.reading() as books:
        return [state.terms.license_id for state in licenses_named(books, name)]


def test_a_prefix_must_be_unique_and_a_name_never_hits_anothers_id(office, issue_as):
    first, second = issue_as("cafe1", "Acme"), issue_as("cafe2", "Acme")
    other, beef = issue_as("a1b2", "Bolt"), issue_as("beef", "Bolt")
    short, butcher = issue_as("11", "a1"), issue_as("22", "Beef")
    assert named(office, " CAFE2 ") == [second]
    assert named(office, "Acme") == [first, second]
    assert (named(office, "a1"), named(office, "a1b2")) == ([short], [other])
    for name, candidates in (("cafe", (first, second)), ("beef", (beef, butcher))):
        with pytest.raises(semiopen.LicenseError, match="could mean 2 licences") as refusal:
            named(office, name)
        assert all(each in refusal.value.message for each in candidates)
    for name in ("", " ", "a1b", "Acm", "%", "f" * 32, "a\0b", "\udcff"):
        with pytest.raises(semiopen.LicenseError, match="has no licence"):
            named(office, name)


def test_a_name_matches_in_any_case_or_normal_form_unless_two_customers_do(office):
    street = office.issue("Müller Straße").license_id
    upper, lower = office.issue("ACME").license_id, office.issue("acme").license_id
    for name in (unicodedata.normalize("NFD", "müller straße"), "MÜLLER\xa0 STRASSE "):
        assert named(office, name) == [street]
    with pytest.raises(semiopen.LicenseError, match="has no licence"):
        named(office, "Muller Strasse")
    assert (named(office, "ACME"), named(office, "acme")) == ([upper], [lower])
    with pytest.raises(semiopen.LicenseError, match="could mean 2"):
        named(office, "Acme")


def test_a_whole_id_reads_no_other_licence_and_beats_a_customer_of_that_name(office, monkeypatch):
    license_id = office.issue().license_id
    office.issue(license_id)
    monkeypatch.delattr(Books, "licenses")
    assert named(office, license_id.upper()) == [license_id]


def test_renewing_never_guesses_and_revoking_takes_the_one_in_force(office, monkeypatch):
    trial, paid = office.issue(expires="1d").license_id, office.issue().license_id
    with pytest.raises(semiopen.LicenseError, match="could mean 2"):
        office.ledger.revoke("Acme")
    later = time.time() + 2 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(semiopen.LicenseError, match=f"{trial} .*expired.*{paid} .*active"):
        office.ledger.renew("Acme", expires="30d")
    assert office.ledger.revoke("acme").terms.license_id == paid
    with pytest.raises(semiopen.LicenseError, match="could mean 2"):
        office.ledger.revoke("Acme")
    assert office.ledger.renew("Acme", expires="30d").terms.license_id == trial


def test_like_takes_a_name(office):
    office.issue(tokens=77)
    path = office.new_path()
    office.ledger.issue(office.package, path, like="acme", customer="Bolt", **SIMULATED)
    assert read_license(path).terms.tokens == 77
