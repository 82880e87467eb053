"""The ledger in a backup."""

import pytest

import semiopen
from semiopen import KeyStore, Licensing
from semiopen.formats.release import Check
from support.deployment import SIMULATED
from support.requests import Asker

pytestmark = pytest.mark.filterwarnings("ignore:Licences restored")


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


def test_a_moved_licence_stays_closed_at_the_builder_and_open_at_the_broker(site, asker, tmp_path):
    before = back_up(site)
    site.transfer()
    after = back_up(site)
    for home in (tmp_path / "clean", site.broker_home):
        for backup in (before, after):
            KeyStore(home).restore(backup)
    assert Licensing(tmp_path / "clean").licenses()[0].moved_at is not None
    assert Asker(site, site.folder / "license").failed_checks() == []


def test_a_passphrase_covers_the_ledger_and_a_conflict_changes_nothing(site, asker, tmp_path):
    (tmp_path / "passphrase").write_text("words")
    secret = {"backup_passphrase_file": tmp_path / "passphrase"}
    assert b'"ledger"' in back_up(site).read_bytes()
    locked = back_up(site, **secret)
    assert b'"ledger"' not in locked.read_bytes()
    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored: 1"):
        KeyStore(tmp_path / "twin").restore(locked, **secret)

    license_id = asker.license.terms.license_id
    Licensing(tmp_path / "twin", passphrase_file=tmp_path / "passphrase").renew(
        license_id, add_tokens=1
    )
    site.builder.renew(license_id, add_tokens=2)
    KeyStore(site.builder_home).rotate()
    twin = KeyStore(tmp_path / "twin", passphrase_file=tmp_path / "passphrase")
    before = twin.catalog(), books(twin.home)
    with pytest.raises(semiopen.LicenseError, match="other terms as revision 2"):
        twin.restore(back_up(site))
    assert (twin.catalog(), books(twin.home)) == before
