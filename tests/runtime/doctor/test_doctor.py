import json
import time

import pytest

import semiopen
from semiopen.formats import protocols
from semiopen.formats.files import write_private
from semiopen.formats.licensing.key_release import Inquiry
from semiopen.formats.licensing.license import read_license
from semiopen.formats.signing import SigningKey
from semiopen.formats.wire.connection_file import read_connection_file
from semiopen.runtime.client import connection
from semiopen.runtime.enclave.attestation import tsm
from support.fake_amd import CHIP_ID, CURRENT, FakeAmd
from support.fake_tsm import FakeTsm
from support.processes import cli, cli_json
from support.requests import Asker

pytestmark = pytest.mark.slow

IMAGE = "11" * 48


def problems(*arguments, **options):
    found = semiopen.doctor(*arguments, **options)
    faults = [each for each in found.findings if each.status == "problem"]
    assert all(each.hint for each in faults)
    assert found.ok == (not faults)
    return " | ".join(f"{each.subject}: {each.message}" for each in faults)


def speaking(name, versions):
    """Makes a server the one of another release."""
    return f"import semiopen.formats.protocols as p\np.{name}_PROTOCOLS = {versions}"


def test_it_follows_a_licence_through_its_life_and_spends_nothing(site, monkeypatch):
    license_id, license = site.issue(tokens=100, lease_tokens=100)
    given = (site.package, "--license", license)
    assert "broker: The broker at " in problems(site.package, license=license)
    site.start_broker()
    well = cli("doctor", *given, home=site.customer_home).stdout
    assert "100 tokens not yet leased" in well
    assert "simulated" in well
    assert site.ledger.grants() == []

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now + 3600)  # noqa: B008
        said = [each.message for each in semiopen.doctor(license=license).findings]
    assert "This machine's clock is 60 minutes ahead of the broker's." in said

    Asker(site, license).lease()
    leased = (
        "None of the licence's 100 tokens is free: 0 are used, 100 are leased to enclaves, "
        "and 0 were lost with enclaves that sent no statement."
    )
    assert problems(license=license) == f"license: {leased}"
    site.ledger.revoke(license_id)
    site.ledger.retire(site.package)
    found = cli_json("doctor", *given, check=False, home=site.customer_home)
    assert found["ok"] is False
    assert [each["message"] for each in found["findings"] if each["status"] == "problem"] == [
        "The licence is revoked.",
        "The vendor has retired this seal.",
        leased,
    ]


def test_only_the_holder_learns_how_a_licence_stands(site):
    asker = Asker(site, site.issue()[1])
    claims = asker.request().request.claims
    inquiry = Inquiry(**claims.model_dump(include=set(Inquiry.model_fields)))
    stale = inquiry.model_copy(update={"nonce": "00" * 16})
    for signed, checks in (
        (asker.license.holder.sign(inquiry), []),
        (SigningKey.generate().sign(inquiry), [2]),
        (asker.license.holder.sign(stale), [5]),
    ):
        standing = asker.granter.standing(signed)
        assert [failure.check for failure in standing.failures] == checks
        assert (standing.tokens_left is None) == bool(checks)


def test_every_fault_is_reported_at_once(site, package_copy, tmp_path, monkeypatch):
    _, license = site.issue(broker=None)
    (package_copy / "config.json").write_text("{}")
    (package_copy / "model.safetensors").write_text("")
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 31 * 86_400)  # noqa: B008
    found = problems(package_copy, license=license, enclave=tmp_path / "absent.json")
    for expected in (
        "package: config.json was changed",
        "package: 'model.safetensors' is not signed",
        "license: The package is signed by",
        "license: By its file, the licence expired",
        "enclave: The connection file",
    ):
        assert expected in found
    assert "not a semiopen package" in problems(tmp_path)
    assert "license: The licence " in problems(license=package_copy / "config.json")


def test_with_no_licence_it_asks_this_homes_key_store(site, tuned, package, monkeypatch):
    assert problems() == problems(package) == problems(tuned[1]) == ""
    assert "no licence and no enclave" in problems(site.package)
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    assert "did not save" in problems(tuned[1])
    site.builder.retire(site.package)
    assert "is retired" in problems(site.package)


def test_an_enclave_is_reached_and_held_to_the_package(site, monkeypatch):
    _, license = site.issue(tokens=100, lease_tokens=100)
    site.start_broker()
    server = site.start_enclave(license).ready()
    monkeypatch.setenv("SEMIOPEN_ENCLAVE", str(server.file))
    assert problems(site.package) == problems(site.package, license=license) == ""
    assert "does not run under the licence" in problems(license=site.issue()[1])
    stranger = {"root_key": SigningKey.generate().public.der}
    other = site.new_path("enclave")
    write_private(other, read_connection_file(server.file).model_copy(update=stranger).to_bytes())
    assert "does not run under the licence" in problems(license=license, enclave=other)
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    assert "runs tiny-llama 1 under seal" in problems(semiopen.rekey(site.package).output)

    for versions, older in (((3, 4), "enclave"), ((0,), "client")):
        monkeypatch.setattr(connection, "STEP_PROTOCOLS", versions)
        with pytest.raises(semiopen.ProtocolError, match=f"Upgrade semiopen in the {older}"):
            semiopen.enclave_status(server.file)
        assert f"so the {older} is too old" in problems(site.package)
    monkeypatch.setattr(connection, "agree", lambda *_: 3)  # A client that does not look.
    with pytest.raises(semiopen.ProtocolError, match="so the enclave is too old"):
        semiopen.enclave_status(server.file)
    monkeypatch.setattr(connection, "agree", protocols.agree)
    monkeypatch.setattr(connection, "STEP_PROTOCOLS", (1, 3))
    assert problems(site.package) == ""
    server.stop()
    assert "cannot be reached" in problems(site.package)


def test_an_enclave_is_not_believed_to_be_hardware(site):
    _, license = site.issue()
    site.start_broker()
    boast = (
        "import semiopen.formats.wire.frames as f\nreal = f.Status.__init__\n"
        "f.Status.__init__ = lambda self, **fields: real(self, **fields | {'tee': 'sev-snp'})"
    )
    server = site.start_enclave(license, prelude=boast).ready()
    assert "another tee than its grant" in problems(enclave=server.file)


@pytest.mark.parametrize(("versions", "older"), [((9,), "enclave"), ((0,), "broker")])
def test_a_broker_of_another_release_names_the_side_to_upgrade(site, versions, older):
    _, license = site.issue()
    site.start_broker(prelude=speaking("RELEASE", versions))
    with pytest.raises(semiopen.ProtocolError, match=f"(?i)upgrade semiopen in the {older}"):
        site.load(license=license)
    assert f"so the {older} is too old" in problems(license=license)


def test_a_request_from_a_later_enclave_is_named_before_it_is_parsed(site, tmp_path):
    _, license = site.issue(broker=None)
    request = Asker(site, license).request(nonce=read_license(license).nonces[0]).request
    later = json.loads(request.to_bytes()) | {"protocol": 9, "format_version": 2, "claims": []}
    (tmp_path / "request.json").write_text(json.dumps(later))
    with pytest.raises(semiopen.ProtocolError, match="upgrade semiopen in the broker"):
        site.ledger.grant(tmp_path / "request.json", tmp_path / "answer.json")


def test_this_machine_is_held_to_a_hardware_licence(site, monkeypatch, tmp_path):
    policy = {"measurements": [IMAGE], "chip_ids": [CHIP_ID], "tcb_floors": ["Milan:snp=24"]}
    _, license = site.issue(tee="sev-snp", broker=None, **policy)
    monkeypatch.setattr(tsm, "_REPORTS", tmp_path / "absent")
    assert "offers no hardware attestation" in problems(license=license)
    amd, good = FakeAmd(), {"measurement": IMAGE, "tcb": {"snp": 24}, "launch_tcb": {"snp": 24}}
    for fields, expected in (
        ({"measurement": "22" * 48}, "tee: The measurement 2222"),
        ({"chip_id": "33" * 64}, "tee: The chip 3333"),
        ({"launch_tcb": {"snp": 3}}, "snp=3, below the floor of 24"),
    ):
        monkeypatch.setattr(tsm, "KERNEL_FILES", FakeTsm(amd, **good | fields))
        assert expected in problems(license=license)
    monkeypatch.setattr(tsm, "KERNEL_FILES", FakeTsm(amd, **good))
    assert problems(license=license) == ""

    _, license = site.issue(tee="sev-snp", broker=None, measurements=[IMAGE], strict=True)
    assert "on Milan, and the licence permits only Genoa, Turin" in problems(license=license)
    genoa, good = FakeAmd("Genoa"), CURRENT["Genoa"] | {"measurement": IMAGE}
    for fields, expected in (
        ({}, ""),
        ({"launch_mitigations": 1}, "tee: The machine's mitigation vector lacks bit 1."),
        ({"platform_info": 1}, "tee: The report's platform_info lacks bit 5."),
    ):
        monkeypatch.setattr(tsm, "KERNEL_FILES", FakeTsm(genoa, **good | fields))
        assert problems(license=license) == expected
