"""The ledger in a backup."""

import time
import warnings

import pytest

import semiopen
from semiopen import KeyStore, Licensing
from semiopen.formats.licensing.key_release import Check
from support.deployment import SIMULATED
from support.requests import Asker, granter_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Licences restored")]


@pytest.fixture
def asker(site):
    """Of an air gap's licence, which the builder's own ledger grants."""
    terms = {"customer": "Acme", "expires": "9d", "tokens": 1000, "lease_tokens": 100}
    site.builder.issue(site.package, site.folder / "license", **terms, **SIMULATED)
    return Asker(site, site.folder / "license", ledger=site.builder)


def back_up(site, home=None, **options):
    path = site.new_path("backup")
    KeyStore(home or site.builder_home).backup(path, **options)
    return path


def books(home):
    return Licensing(home).licenses(), Licensing(home).grants()


def test_backups_merge_to_the_latest_state_in_any_order(site, asker, tmp_path):
    first, second, unused, *_ = asker.license.nonces
    license_id, backups = asker.license.terms.license_id, [back_up(site)]
    asker.lease(nonce=first)
    backups.append(back_up(site))
    asker.lease(nonce=second)
    asker.granter.settle(asker.statement(used=130))
    site.builder.renew(license_id, add_tokens=5)
    site.builder.revoke(license_id)
    backups.append(back_up(site))
    expected = books(site.builder_home)
    assert expected[0][0].spent == 130

    for name, order in {"forward": backups, "backward": backups[::-1]}.items():
        for backup in order:
            KeyStore(tmp_path / name).restore(backup)
        assert books(tmp_path / name) == expected
        again = Asker(site, site.folder / "license", ledger=Licensing(tmp_path / name))
        assert again.failed_checks(nonce=second) == [Check.REVOCATION, Check.NONCE]
        assert again.failed_checks(nonce=unused) == [Check.REVOCATION]
    KeyStore(site.builder_home).restore(backups[0])
    assert books(site.builder_home) == expected


@pytest.mark.parametrize("is_exported", [False, True])
def test_leases_from_both_sides_of_a_restore_add_up(site, asker, tmp_path, is_exported):
    nonces, home = iter(asker.license.nonces), site.builder_home
    asker.lease(nonce=next(nonces))
    if is_exported:
        site.transfer()
        home, asker.granter = site.broker_home, granter_of(site.ledger)
    older = back_up(site, home)
    asker.lease(nonce=next(nonces), unused=90)
    newer = back_up(site, home)
    KeyStore(tmp_path / "clean").restore(older)
    asker.granter = granter_of(Licensing(tmp_path / "clean"))
    asker.lease(nonce=next(nonces))
    for _ in range(2):
        KeyStore(tmp_path / "clean").restore(newer)
        assert Licensing(tmp_path / "clean").licenses()[0].spent == 100 + 10 + 100


def test_a_moved_licence_stays_closed_at_the_builder(site, asker, source, tmp_path, new_home):
    before = back_up(site)
    site.transfer()
    after = back_up(site)
    own = semiopen.pack(source, tmp_path / "own", layers=2).output
    Licensing().issue(own, tmp_path / "own.json", customer="B", expires="1d", tokens=1, **SIMULATED)
    for home, order in ((new_home, (before, after)), (tmp_path / "clean", (after, before))):
        with warnings.catch_warnings(action="ignore"):
            for backup in order:
                KeyStore(home).restore(backup)
        assert Licensing(home).licenses()[-1].moved_at is not None


def test_a_builders_and_its_brokers_books_are_never_mixed(site, tmp_path):
    unlicensed, clean = back_up(site), tmp_path / "clean"
    KeyStore(clean).restore(unlicensed)
    site.issue()
    builders, brokers = back_up(site), back_up(site, site.broker_home)
    for home, backup in (
        (site.broker_home, unlicensed),
        (site.broker_home, builders),
        (site.builder_home, brokers),
        (clean, brokers),
    ):
        before = KeyStore(home)._keyring.read(), books(home)
        with pytest.raises(semiopen.KeyStoreError, match="a SEMIOPEN_HOME of its own"):
            KeyStore(home).restore(backup)
        assert (KeyStore(home)._keyring.read(), books(home)) == before
    (export,) = site.folder.glob("export*")
    with pytest.raises(semiopen.LicenseError, match="another with its root key"):
        Licensing(clean).import_keys(export)
    assert books(clean) == ([], [])


def test_a_renewal_that_a_restore_forgot_blocks_no_later_export(site, asker, tmp_path, monkeypatch):
    license_id, backup = asker.license.terms.license_id, back_up(site)
    for _ in range(2):
        site.builder.renew(license_id, add_tokens=1)
    site.transfer()
    KeyStore(tmp_path / "clean").restore(backup)
    site.builder = Licensing(tmp_path / "clean")
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 5)  # noqa: B008
    site.builder.renew(license_id, add_tokens=7)
    site.builder.retire(site.package)
    with pytest.warns(semiopen.SemiOpenWarning, match="renewed twice as revision 2"):
        site.transfer()
    assert site.state(license_id).terms.tokens == 1007
    assert KeyStore(site.broker_home).catalog().retired


def test_a_passphrase_covers_the_ledger(site, asker, tmp_path):
    (tmp_path / "passphrase").write_text("words")
    secret = {"backup_passphrase_file": tmp_path / "passphrase"}
    assert b'"ledger"' in back_up(site).read_bytes()
    locked = back_up(site, **secret)
    assert b'"ledger"' not in locked.read_bytes()
    locked.write_text(locked.read_text(), "utf-16")
    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored: 1"):
        KeyStore(tmp_path / "twin").restore(locked, **secret)
    assert books(tmp_path / "twin") == books(site.builder_home)


def test_a_store_serves_as_a_backup_but_not_the_reverse(site, asker, tmp_path):
    store = site.builder_home / "keys/keystore.json"
    assert KeyStore(tmp_path / "clean").restore(store) == 4
    back_up(site).replace(store)
    with pytest.raises(semiopen.KeyStoreError, match="keys restore"):
        KeyStore(site.builder_home).catalog()
