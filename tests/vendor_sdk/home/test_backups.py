"""The ledger in a backup."""

import base64
import gzip
import json
import time
import warnings
import zipfile

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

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


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_ledger_opens_as_the_specification_says_and_a_passphrase_covers_it(
    site, asker, tmp_path
):
    plain = members(back_up(site))
    secret = base64.b64decode(json.loads(plain["keys.json"])["unlocked"]["secrets"]["ledger_key"])
    opened = AESGCM(secret[:32]).decrypt(bytes(12), plain["ledger"] + secret[32:], None)
    assert gzip.decompress(opened).startswith(b"SQLite format 3")

    (tmp_path / "passphrase").write_text("words")
    secret = {"backup_passphrase_file": tmp_path / "passphrase"}
    locked = back_up(site, **secret)
    assert b"ledger_key" not in locked.read_bytes()
    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored: 1"):
        KeyStore(tmp_path / "twin").restore(locked, **secret)
    assert books(tmp_path / "twin") == books(site.builder_home)
    keys = back_up(site, keys_only=True, **secret)
    keys.write_text(keys.read_text(), "utf-16")
    assert KeyStore(tmp_path / "keys").restore(keys, **secret) == 4


def test_a_damaged_backup_changes_nothing_and_may_still_give_its_keys(site, asker, tmp_path):
    path, fresh = back_up(site), KeyStore(tmp_path / "fresh")
    whole, keys = path.read_bytes(), members(path)["keys.json"]
    path.write_bytes(whole[:-30])
    with pytest.raises(semiopen.KeyStoreError, match="cut short"):
        fresh.restore(path)
    with zipfile.ZipFile(swapped := tmp_path / "swapped", "w") as archive:
        archive.writestr("ledger", members(back_up(site))["ledger"])
        archive.writestr("keys.json", keys)
    path.write_bytes(whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
    method = whole.rindex(b"PK\1\2", 0, whole.rindex(b"PK\1\2")) + 10  # The ledger's.
    (as_bzip2 := tmp_path / "bzip2").write_bytes(whole[:method] + b"\x0c" + whole[method + 1 :])
    for damaged in (path, swapped, as_bzip2):
        with pytest.raises(semiopen.KeyStoreError, match="--keys-only"):
            fresh.restore(damaged)
    assert not (tmp_path / "fresh/keys/keystore.json").exists()
    assert fresh.restore(path, keys_only=True) == 4


def test_a_store_serves_as_a_backup_but_not_the_reverse(site, asker, tmp_path):
    store = site.builder_home / "keys/keystore.json"
    assert KeyStore(tmp_path / "clean").restore(store) == 4
    back_up(site, keys_only=True).replace(store)
    with pytest.raises(semiopen.KeyStoreError, match="keys restore"):
        KeyStore(site.builder_home).catalog()
