"""Carrying customers to new seals and packages, and retiring and replacing keys."""

import time
from types import SimpleNamespace

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Check
from semiopen.formats.licensing.license import read_license
from semiopen.runtime.enclave.lease.leasing import Leasing
from semiopen.vendor_sdk.granting import grant_signing
from support.deployment import SIMULATED
from support.processes import cli, cli_json
from support.requests import Asker
from support.tiny import generated, prompts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_builder")]

IMAGE, NEW_IMAGE, CHIP = "11" * 48, "22" * 48, "33" * 64
OWN = {"license_id", "revision", "package_id", "seal_ids", "version", "holder_key", "issued_at"}


@pytest.fixture
def second(site, later_source):
    return semiopen.pack(later_source, site.folder / "v2", layers=2, version="v2").output


def asker(site, package, license, **options):
    return Asker(SimpleNamespace(package=package, ledger=site.ledger), license, **options)


def carried(terms):
    return terms.model_dump(exclude=OWN)


def test_like_carries_the_latest_terms_by_file_or_id(site, second):
    license_id, path = site.issue(
        tee="sev-snp",
        measurements=[IMAGE],
        chip_ids=[CHIP],
        tcb_floors=["Milan:snp=24,microcode=219", "Genoa:snp=23"],
        vmpl=2,
        lease_time="5m",
        lease_tokens=77,
    )
    old = site.builder.renew(license_id, add_tokens=5, expires="1d").terms
    for like in (path, license_id):
        output = site.new_path("like")
        cli("license", "issue", second, "-o", output, "--like", like)
        new = read_license(output).terms
        assert carried(new) == carried(old)
        assert (new.version, new.package_id) == ("v2", semiopen.inspect(second).package_id)
        assert new.holder_key != old.holder_key

    changes = {"measurements": [NEW_IMAGE], "tokens": 9, "vmpl": 0}
    with pytest.warns(semiopen.SemiOpenWarning, match="If it was revoked only there"):
        new = site.builder.issue(second, site.new_path("like"), like=path, **changes).terms
    assert dict(new.hardware) == dict(old.hardware) | {"measurements": [NEW_IMAGE], "vmpl": 0}
    assert (new.tokens, new.expires) == (9, old.expires)


def test_like_never_discloses_new_weights_unasked_or_revives_a_customer(site, second):
    terms = {"customer": "Acme", "expires": "1d", "tokens": 10, **SIMULATED}
    old = site.builder.issue(site.package, site.new_path("old"), **terms).terms.license_id
    output = site.new_path("new")
    with pytest.raises(semiopen.LicenseError, match="gives its holder the sealed weights"):
        site.builder.issue(second, output, like=old)
    with pytest.raises(semiopen.LicenseError, match="needs --expires, --tokens, --tee"):
        site.builder.issue(second, output, customer="Acme")
    site.builder.issue(second, output, like=old, disclose_weights=True)
    assert len(read_license(output).nonces) == 100
    online = {"like": old, "broker": site.url, "disclose_weights": True}
    assert site.builder.issue(second, site.new_path("online"), **online).terms.lease_seconds == 3600
    site.builder.revoke(old)
    with pytest.raises(semiopen.LicenseError, match="is revoked"):
        site.builder.issue(second, site.new_path("new"), like=old, disclose_weights=True)


def test_a_wrong_package_is_named_with_the_right_one(site, second):
    _, license = site.issue()
    with pytest.raises(semiopen.WrongPackageError, match=r"for tiny-llama 1 .* is tiny-llama v2 "):
        semiopen.SemiOpenModel.from_pretrained(second, license=license)
    rekeyed = semiopen.rekey(site.package).output
    with pytest.raises(semiopen.WrongPackageError, match=r"under seal .* under seal"):
        semiopen.SemiOpenModel.from_pretrained(rekeyed, license=license)


def test_both_seals_share_an_allowance_until_the_old_one_is_retired(site, second):
    license_id, old_file = site.issue(tokens=1000, lease_tokens=100)
    site.issue(customer="Forgotten")
    rekeyed, new_file = semiopen.rekey(site.package).output, site.new_path("license")
    with pytest.raises(semiopen.WrongPackageError, match="--like"):
        site.builder.renew(license_id, new_file, add_seal=second)
    site.builder.renew(license_id, new_file, add_seal=rekeyed)
    site.transfer()
    on_old, on_new = asker(site, site.package, old_file), asker(site, rekeyed, new_file)
    repeated = on_old.request().request
    assert on_old.failed_checks(repeated) == []
    assert on_new.lease().license_tokens_left == 800

    warned = cli("keys", "retire", site.package).stderr
    assert "another seal of tiny-llama 1: Forgotten." in warned
    assert "The broker still releases" in warned
    site.transfer()
    assert on_old.failed_checks() == [Check.RETIREMENT]
    assert Check.RETIREMENT in on_old.failed_checks(repeated)
    assert on_new.failed_checks() == []
    with pytest.raises(semiopen.GrantError, match="is retired"):
        semiopen.SemiOpenModel.from_pretrained(site.package)
    with pytest.raises(semiopen.LicenseError, match="is retired"):
        site.issue()
    assert semiopen.verify(semiopen.rekey(site.package, site.folder / "revived").output).ok


def test_an_old_export_revives_no_seal_and_a_new_one_holds_no_retired_key(site, tmp_path):
    _, license = site.issue()
    site.builder.export_keys(site.package, tmp_path / "before")
    seal_id = site.ledger.retire(site.package)
    site.ledger.import_keys(tmp_path / "before")
    assert Asker(site, license).failed_checks() == [Check.RETIREMENT]
    key = semiopen.KeyStore()._keyring.read().model_dump(mode="json")["secrets"][seal_id]
    assert key in (tmp_path / "before").read_text()
    with pytest.warns(semiopen.SemiOpenWarning):
        site.builder.retire(seal_id)
    site.builder.export_keys(site.package, tmp_path / "after")
    assert key not in (tmp_path / "after").read_text()


def test_a_key_for_each_customer_is_never_guessed(site):
    own = semiopen.rekey(site.package).manifest
    terms = {"customer": "Acme", "expires": "1d", "tokens": 10, **SIMULATED}
    with pytest.raises(semiopen.LicenseError, match="2 seals in use"):
        site.builder.issue(own.package_id, site.new_path("license"), **terms)
    with pytest.raises(semiopen.LicenseError, match="a package's id"):
        site.builder.retire(own.package_id)
    state = site.builder.issue(own.seal_id, site.new_path("license"), **terms)
    assert state.terms.seal_ids == [own.seal_id]

    listed = cli_json("list")
    (package,) = listed["packages"]
    first, second = package["seals"]
    assert (second["seal_id"], second["rekeyed_from"]) == (own.seal_id, first["seal_id"])
    assert [each["customer"] for each in listed["licenses"]] == ["Acme"]
    shown = cli("list").stdout
    assert all(each in shown for each in (own.seal_id, own.package_id, state.terms.license_id))


def test_an_empty_home_is_listed_and_left_empty(tmp_path):
    assert "no packages" in cli("list", home=tmp_path / "none").stdout
    assert not (tmp_path / "none").exists()


def test_the_grant_key_is_replaced_under_a_running_enclave(site, stock):
    def signer():
        granted = asker.granter.decide(asker.request().request).granted
        return granted.grant.signatures[0].keyid

    _, license = site.issue(lease_tokens=24)
    asker, before = Asker(site, license), (license.read_bytes(), semiopen.KeyStore().public_key())
    site.start_broker()
    model, old = site.load(license=license), signer()
    new = cli("keys", "rotate").stdout.strip()
    assert signer() == old
    site.transfer()
    assert signer() == new != old
    leases = len(site.ledger.grants())
    for _ in range(2):
        assert generated(model, prompts()) == generated(stock, prompts())
    assert len(site.ledger.grants()) > leases
    assert before == (license.read_bytes(), semiopen.KeyStore().public_key())
    assert "replaced" in cli("keys", home=site.broker_home).stdout


def test_a_grant_key_alone_cannot_renew_a_lease(site, monkeypatch):
    asker = Asker(site, site.issue()[1])
    source = SimpleNamespace(
        is_manual=False,
        challenge=lambda: asker.granter.challenge().to_bytes(),
        exchange=lambda _: asker.granter.decide(leasing._pending.request).to_bytes(),
    )
    leasing = Leasing(asker.identity, source)
    leasing._ask()
    tokens, keys = leasing.meter.tokens_left, grant_signing.SealKeys.load
    monkeypatch.setattr(
        grant_signing.SealKeys,
        "load",
        lambda *given: grant_signing.SealKeys(**vars(keys(*given)) | {"content_key": bytes(32)}),
    )
    with pytest.raises(semiopen.GrantError, match="does not hold this seal's key"):
        leasing._ask()
    assert leasing.meter.status_fields()["lease"] == 1
    assert leasing.meter.tokens_left == tokens


def test_no_lease_outlives_its_grant_key_and_clients_know_it(site, monkeypatch):
    _, license = site.issue(expires="900d", lease_time="366d")
    assert Asker(site, license).lease().seconds <= 365 * 86_400
    site.start_broker()
    file = site.start_enclave(license).ready().file
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 394 * 86_400)
    assert semiopen.enclave_status(file).lease == 1
    monkeypatch.setattr(time, "time", lambda: now + 396 * 86_400)
    with pytest.raises(semiopen.GrantError, match="out of date"):
        semiopen.enclave_status(file)


def test_the_start_of_a_packages_id_retires_no_seal(site):
    manifest = semiopen.inspect(site.package)
    with pytest.raises(semiopen.LicenseError, match="is a package's id"):
        site.builder.retire(manifest.package_id[:8])
    assert site.builder.retire(manifest.seal_id[:8]) == manifest.seal_id
