"""Issuing and renewing licences, and moving them to a broker."""

import base64
import datetime
import json
import time

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Check
from semiopen.formats.licensing.license import read_license
from semiopen.vendor_sdk.licensing.term_input import parse_expiry
from support.deployment import SIMULATED
from support.processes import cli, cli_json
from support.requests import Asker

IMAGE = "11" * 48
USUAL = {"customer": "Acme", "expires": "30d", "tokens": "1M"}


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"tee": "simulated"}, "--disclose-weights"),
        ({**SIMULATED, "tee": ["simulated", "tdx"]}, "never both"),
        ({**SIMULATED, "measurements": [IMAGE]}, "never both"),
        ({"tee": "sev-snp"}, "measurement"),
        ({"tee": "sgx"}, "must be one of"),
        ({**SIMULATED, "expires": "2001-01-01"}, "has passed"),
        ({**SIMULATED, "expires": "01/02/2030"}, "2030-12-31"),
        ({**SIMULATED, "expires": "2030-02-30"}, "no date"),
        ({**SIMULATED, "tokens": "1.000"}, "allowance"),
        ({**SIMULATED, "tokens": 0}, "allowance"),
        ({**SIMULATED, "lease_time": "0s"}, "lease_seconds"),
        ({**SIMULATED, "customer": "a\nb"}, "customer"),
        ({**SIMULATED, "broker": "file:///x"}, "not an http"),
        ({**SIMULATED, "nonces": 0}, "neither a broker nor nonces"),
    ],
)
def test_bad_terms_are_refused_and_leave_nothing(site, terms, cause):
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        site.builder.issue(site.package, site.folder / "out.json", **USUAL | terms)
    assert not (site.folder / "out.json").exists()
    assert site.builder.licenses() == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("2030-01-01", 1_893_542_399),
        (datetime.date(2030, 1, 1), 1_893_542_399),
        ("2030-01-01T02:00+02:00", 1_893_456_000),
        ("2d", 1000 + 172_800),
        (datetime.timedelta(hours=1), 4600),
    ],
)
def test_expiries(given, expected):
    assert parse_expiry(given, 1000) == expected


def test_a_licence_file_is_private_survives_mail_and_cannot_be_edited(site):
    license_id, path = site.issue(tokens=1000)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(semiopen.LicenseError, match="exists"):
        site.builder.issue(site.package, path, **USUAL, **SIMULATED)
    text = path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert read_license(path).terms.license_id == license_id

    fields = json.loads(text)
    payload = base64.b64decode(fields["terms"]["payload"])
    fields["terms"]["payload"] = base64.b64encode(payload.replace(b":1000,", b":9000,")).decode()
    path.write_text(json.dumps(fields))
    with pytest.raises(semiopen.IntegrityError):
        read_license(path)


def test_a_request_carries_no_private_key(site):
    _, path = site.issue()
    secret = json.loads(path.read_text())["holder_private_key"]
    assert secret.encode() not in Asker(site, path).request().request.to_bytes()


def test_the_customers_old_file_gets_the_renewed_terms(site, monkeypatch):
    license_id, path = site.issue(tokens=100, lease_tokens=100, expires="1d")
    asker = Asker(site, path)
    asker.lease()
    later = time.time() + 2 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert asker.failed_checks() == [Check.EXPIRY, Check.ALLOWANCE]
    site.builder.renew(license_id, expires="10d", add_tokens=250)
    site.transfer()
    lease = asker.lease()
    assert (lease.tokens, lease.license_tokens_left) == (100, 150)
    assert lease.license_expires == int(later) + 10 * 86_400
    with pytest.raises(semiopen.LicenseError, match="cannot shorten"):
        site.builder.renew(
            license_id, expires=datetime.datetime.fromtimestamp(later + 60, datetime.UTC)
        )


def test_a_renewed_file_brings_new_nonces(site):
    license_id, path = site.issue(broker=None, nonces=1)
    site.builder.renew(license_id, site.folder / "new.json", nonces=2)
    site.transfer()
    nonces = read_license(site.folder / "new.json").nonces
    assert nonces[:1] == read_license(path).nonces
    assert [Asker(site, path).failed_checks(nonce=nonce) for nonce in nonces] == [[], [], []]


def test_a_broker_gets_one_packages_keys_and_never_the_root_or_a_holder_key(
    site, source, monkeypatch
):
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    semiopen.pack(source, site.folder / "other", layers=1, name="other")
    license_id, _ = site.issue()
    builder, broker = semiopen.KeyStore(site.builder_home), semiopen.KeyStore(site.broker_home)
    expected = {semiopen.inspect(site.package).seal_id, *builder.catalog().grant_keys}
    assert broker._keyring.read().secrets.keys() == expected
    for attempt in (
        lambda: site.ledger.issue(site.package, site.folder / "x.json", **USUAL, **SIMULATED),
        lambda: site.ledger.renew(license_id, add_tokens=1),
        lambda: site.ledger.export_keys(site.package, site.folder / "y.json"),
    ):
        with pytest.raises(semiopen.MissingKeyError, match="only the public half"):
            attempt()


def test_a_broker_whose_grant_key_has_expired_refuses_until_the_next_import(site, monkeypatch):
    asker = Asker(site, site.issue(expires="900d")[1])
    later = time.time() + 350 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.warns(semiopen.SemiOpenWarning, match="expires in 14 days"):
        asker.granter.check_health()
    later += 50 * 86_400
    with pytest.raises(semiopen.MissingKeyError, match="has expired"):
        asker.granter.check_health()
    assert asker.failed_checks() == [Check.PACKAGE]
    site.transfer()
    assert asker.lease().number == 1


def test_an_export_can_have_a_passphrase_and_cannot_return_to_its_own_home(site):
    site.issue()
    path, passphrase = site.folder / "export.json", site.folder / "passphrase"
    passphrase.write_text("in transit")
    site.builder.export_keys(site.package, path, export_passphrase_file=passphrase)
    key = semiopen.KeyStore(site.builder_home)._keyring.seal(
        semiopen.inspect(site.package).seal_id
    )[1]
    assert base64.b64encode(key) not in path.read_bytes()
    assert site.ledger.import_keys(path, export_passphrase_file=passphrase) == 1
    with pytest.raises(semiopen.LicenseError, match="exported from this home"):
        site.builder.import_keys(path, export_passphrase_file=passphrase)


def test_a_hardware_licence_with_no_enclave_says_how_to_start_one(site):
    with pytest.warns(semiopen.SemiOpenWarning, match="The licence admits"):
        _, path = site.issue(tee="sev-snp", measurements=[IMAGE])
    with pytest.raises(semiopen.LicenseError, match="semiopen enclave serve"):
        site.load(license=path)


def test_a_licence_for_another_package_is_refused_before_anything_starts(site, package):
    _, path = site.issue()
    with pytest.raises(semiopen.SignerError, match="the licence's root key"):
        semiopen.SemiOpenModel.from_pretrained(package, license=path)


def test_the_commands(site):
    builder, broker = (
        {"home": h, "cwd": site.folder} for h in (site.builder_home, site.broker_home)
    )
    machine = {"format": "semiopen.machine", "format_version": 1, "tee": "sev-snp"}
    tcb = {"bootloader": 4, "tee": 0, "snp": 24, "microcode": 219}
    machine |= {"product": "Milan", "chip_id": "ab" * 64, "tcb": tcb}
    (site.folder / "machine.json").write_text(json.dumps(machine))
    name = "Robert'); DROP TABLE licenses;-- [red]"
    issued = cli_json(
        *("license", "issue", "package", "-o", "acme.json", "--customer", name),
        *("--expires", "90d", "--tokens", "5M", "--tee", "sev-snp", "--measurement", IMAGE),
        *("--machine", "machine.json"),
        **builder,
    )
    hardware = issued["hardware"]
    assert (hardware["measurements"], hardware["chip_ids"]) == ([IMAGE], ["ab" * 64])
    assert hardware["tcb_floors"] == {"Milan": tcb}
    license_id = issued["license_id"]
    assert (
        cli_json("license", "renew", license_id, "--add-tokens", "1M", **builder)["tokens"] == 6e6
    )

    cli("keys", "export", "package", "-o", "export.json", "--air-gapped", **builder)
    assert cli("keys", "import", "export.json", **broker).stdout == "Licences imported: 1\n"
    assert (
        "moved to a broker" in cli("license", "revoke", license_id, check=False, **builder).stderr
    )
    assert cli_json("license", "revoke", license_id, **broker)["status"] == "revoked"
    assert name in cli("license", "list", **broker).stdout
    assert cli_json("license", "grants", license_id, **broker) == {"grants": []}
