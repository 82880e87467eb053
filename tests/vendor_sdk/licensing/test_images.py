"""Licences for an image: issuing them, granting under them, and moving them to another image."""

import json
import shutil
import warnings

import pytest
from click.testing import CliRunner

import semiopen
from semiopen.cli import main
from semiopen.formats.image.description import open_image
from semiopen.formats.licensing.key_release import Check
from semiopen.formats.licensing.license import read_license
from semiopen.runtime.enclave.attestation.tsm import TsmAttester
from support.deployment import SIMULATED, deployed
from support.fake_amd import CHIP_ID, CURRENT, FakeAmd, certificate_table
from support.fake_tsm import FakeTsm
from support.measurable_images import launch_digest, measurable_image
from support.requests import Asker

USUAL = {"customer": "Acme", "expires": "30d", "tokens": "1M"}
RTMR0, OTHER_RTMR0 = "a0" * 48, "b0" * 48


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("site"), source) as site:
        site.root = semiopen.inspect(site.package).root.fingerprint
        site.image = measurable_image(site.folder / "image", site.root)
        site.update = measurable_image(site.folder / "update", site.root, initrd=b"updated")
        yield site


@pytest.fixture(scope="module")
def genoa():
    with pytest.MonkeyPatch.context() as patch:
        yield FakeAmd("Genoa").trust(patch)


def issue(site, package=None, **terms):
    terms = USUAL | {"image": site.image} | terms
    return site.builder.issue(package or site.package, site.new_path("license"), **terms).terms


def enclave(site, license, amd, measurement, **fields):
    fields = CURRENT[amd.product] | {"measurement": measurement} | fields
    return Asker(site, license, TsmAttester(FakeTsm(amd, **fields)))


def request_file(site, amd, measurement, **fields):
    _, license = site.issue(tee="sev-snp", measurements=["11" * 48], strict=True)
    request = enclave(site, license, amd, measurement, **fields).request().request
    (path := site.new_path("request")).write_bytes(request.to_bytes(indent=1))
    return path


def tdx_measurement(folder, rtmr0):
    tdx = open_image(folder).description.tdx
    return f"{tdx.mrtd}:{rtmr0}:{tdx.rtmr1}:{tdx.rtmr2}"


def run(site, *arguments):
    environment = {"SEMIOPEN_HOME": str(site.builder_home)}
    return CliRunner().invoke(main, [*map(str, arguments)], env=environment, catch_exceptions=False)


def test_the_key_goes_only_to_the_image_on_current_firmware_and_not_on_milan(site, genoa, amd):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The licence admits")
        _, license = site.issue(tee=(), image=site.image)
    assert read_license(license).terms.tees == ["sev-snp"]
    ours, named_milan = launch_digest(site.image), launch_digest(site.image, 8, "EPYC-Milan")
    for chip, measurement, fields, checks in (
        (genoa, ours, {}, []),
        (genoa, named_milan, {}, []),
        (amd, ours, {}, [Check.TCB]),  # A real Milan, whose host calls it a Genoa.
        (genoa, ours, {"launch_mitigations": 0}, [Check.TCB]),
        (genoa, launch_digest(site.update), {}, [Check.MEASUREMENT]),
    ):
        assert enclave(site, license, chip, measurement, **fields).failed_checks() == checks
    with pytest.warns(semiopen.SemiOpenWarning, match="admits Milan"):
        _, license = site.issue(tee=(), image=site.image, allow_milan=True)
    assert enclave(site, license, amd, ours).failed_checks() == []


def test_the_measurements_come_from_the_files_and_not_from_image_json(site, tmp_path):
    forged = shutil.copytree(site.image, tmp_path / "forged")
    fields = json.loads((forged / "image.json").read_text())
    fields["sev_snp"][0]["measurement"] = fields["tdx"]["rtmr2"] = "66" * 48
    (forged / "image.json").write_text(json.dumps(fields))
    with pytest.warns(semiopen.SemiOpenWarning, match="files do not give"):
        found = issue(site, image=forged, rtmr0=RTMR0)
    assert found.hardware == issue(site, rtmr0=RTMR0).hardware
    (forged / "initrd").write_text("changed")
    with pytest.raises(semiopen.IntegrityError, match="initrd has changed"):
        issue(site, image=forged)


def test_the_kinds_follow_what_is_given(site, sample):
    both = issue(site, image=[site.image, str(site.update)], rtmr0=[RTMR0, OTHER_RTMR0.upper()])
    listed = set(both.hardware.measurements)
    assert both.tees == ["sev-snp", "tdx"]
    assert {launch_digest(site.image), launch_digest(site.update)} < listed
    assert {each for each in listed if ":" in each} == {
        tdx_measurement(folder, rtmr0)
        for folder in (site.image, site.update)
        for rtmr0 in (RTMR0, OTHER_RTMR0)
    }
    for terms in ({"tee": "tdx"}, {"chip_ids": [sample("tdx/v4-uptodate").expected["ppid"]]}):
        tdx = issue(site, rtmr0=RTMR0, **terms)
        assert (tdx.tees, tdx.hardware.measurements) == (
            ["tdx"],
            [tdx_measurement(site.image, RTMR0)],
        )
    with pytest.warns(semiopen.SemiOpenWarning, match="MRTD shows a firmware other than"):
        assert issue(site, rtmr0=RTMR0, machines=[sample("tdx/v4-uptodate").file]).tees == ["tdx"]
    more = issue(site, measurements=["11" * 48]).hardware.measurements
    assert more == [*issue(site).hardware.measurements, "11" * 48]


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        (SIMULATED, "simulated licence checks no image"),
        ({"tee": "simulated"}, "simulated licence checks no image"),
        ({"tee": "tdx"}, "needs RTMR 0.*enclave probe"),
        ({"tee": "sev-snp", "rtmr0": RTMR0}, "RTMR 0 is for tdx"),
        ({"rtmr0": "00" * 48}, "not an RTMR 0"),
        ({"rtmr0": RTMR0[1:]}, "95 characters"),
        ({"image": None, "tee": "tdx", "rtmr0": RTMR0}, "Give --image too"),
        ({"image": None, **SIMULATED, "strict": True}, "never both"),
        ({"image": "absent"}, "is not an image"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(site, terms, cause):
    before = site.builder.licenses()
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        site.builder.issue(site.package, site.folder / "x", **USUAL | {"image": site.image} | terms)
    assert not (site.folder / "x").exists()
    assert site.builder.licenses() == before


def test_an_image_that_could_not_run_the_package_is_refused(site, source, tmp_path, monkeypatch):
    with pytest.raises(semiopen.SignerError, match=f"only the root key {'ab' * 32}"):
        issue(site, image=[site.image, measurable_image(tmp_path / "other", "ab" * 32)])
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    plain = semiopen.pack(source, tmp_path / "plain", layers=2, name="plain", onnx=False).output
    with pytest.raises(semiopen.LicenseError, match=r"has no graph.*--engine torch"):
        issue(site, plain)
    torch_image = measurable_image(tmp_path / "torch", site.root, engine="torch")
    assert issue(site, plain, image=torch_image).name == "plain"


def test_a_renewal_moves_the_customers_old_file_to_a_new_image(site, genoa):
    license_id, license = site.issue(tee=(), image=site.image, chip_ids=[CHIP_ID])
    before = read_license(license).terms.hardware
    old, new = (enclave(site, license, genoa, launch_digest(i)) for i in (site.image, site.update))
    assert (old.failed_checks(), new.failed_checks()) == ([], [Check.MEASUREMENT])
    site.builder.renew(license_id, image=[site.image, site.update])
    site.transfer()
    assert (old.failed_checks(), new.failed_checks()) == ([], [])
    after = site.builder.renew(license_id, image=site.update).terms.hardware
    site.transfer()
    assert (old.failed_checks(), new.failed_checks()) == ([Check.MEASUREMENT], [])
    assert after.model_copy(update={"measurements": before.measurements}) == before


def test_a_renewal_keeps_rtmr_0_only_for_the_same_firmware(site, tmp_path):
    license_id = issue(site, tee="tdx", rtmr0=RTMR0).license_id

    def listed(**options):
        return site.builder.renew(license_id, **options).terms.hardware.measurements

    assert listed(image=site.update) == [tdx_measurement(site.update, RTMR0)]
    other = measurable_image(tmp_path / "other", site.root, firmware_mark=b"newer")
    with pytest.raises(semiopen.SemiOpenError, match="needs RTMR 0"):
        listed(image=other)
    assert listed(image=other, rtmr0=OTHER_RTMR0) == [tdx_measurement(other, OTHER_RTMR0)]


def test_a_renewal_raises_floors_after_a_new_bulletin(site, genoa):
    license_id, license = site.issue(tee=(), image=site.image)

    def failed(snp, microcode):
        tcb = {"snp": snp, "microcode": microcode}
        return enclave(site, license, genoa, launch_digest(site.image), tcb=tcb).failed_checks()

    assert failed(28, 86) == []
    floors = ("--tcb-floor", "Genoa:snp=30", "--tcb-floor", "Genoa/00a10f11:microcode=91")
    assert run(site, "license", "renew", license_id, *floors).exit_code == 0
    site.transfer()
    assert [failed(29, 91), failed(30, 90), failed(30, 91)] == [[Check.TCB], [Check.TCB], []]


def test_a_renewals_floors_never_admit_more(site):
    def renewed(terms, *floors, **options):
        return site.builder.renew(terms.license_id, tcb_floors=floors, **options).terms.hardware

    strict = issue(site, rtmr0=RTMR0)
    assert renewed(strict, "Genoa:snp=1,mitigations=0") == strict.hardware
    for floor in ("Milan:snp=99", "Genoa/00a10f13:microcode=99"):
        with pytest.raises(semiopen.SemiOpenError, match="does not permit"):
            renewed(strict, floor)
    assert renewed(strict, "Genoa:snp=30", strict=True).tcb_floors["Genoa"] == {"snp": 30}
    with pytest.warns(semiopen.SemiOpenWarning, match="The licence admits"):
        plain = issue(site, strict=False, tcb_floors=["Genoa:snp=23,tee=1", "Turin:snp=4"])
    with pytest.warns(semiopen.SemiOpenWarning, match="The licence admits"):
        raised = renewed(plain, "Genoa:snp=30").tcb_floors
    assert raised == {"Genoa": {"snp": 30, "tee": 1}, "Turin": {"snp": 4}}
    with pytest.warns(semiopen.SemiOpenWarning, match="The licence admits"):
        both = issue(site, strict=False, rtmr0=RTMR0)
    with pytest.raises(semiopen.SemiOpenError, match="none for tdx"):
        renewed(both, "Genoa:snp=30")
    with pytest.raises(semiopen.LicenseError, match="simulated licence checks no"):
        renewed(issue(site, image=None, **SIMULATED), "Genoa:snp=30")


def test_an_older_licence_becomes_strict_only_when_asked(site):
    def version(terms):
        return terms.model_dump()["format_version"]

    older = {"tee": "sev-snp", "measurements": ["11" * 48], "tcb_floors": ["Genoa:snp=23"]}
    with pytest.warns(semiopen.SemiOpenWarning, match="admits firmware.*Genoa below snp=28"):
        old = issue(site, image=None, **older)
    with pytest.warns(semiopen.SemiOpenWarning, match="admits firmware"):
        moved = site.builder.renew(old.license_id, image=site.image).terms
    plain = issue(site, strict=False, tcb_floors=["Genoa:snp=23"])
    assert plain.hardware == moved.hardware
    assert version(old) == version(moved) == version(plain) == 1
    copied = issue(site, like=old.license_id)
    raised = site.builder.renew(old.license_id, strict=True).terms
    assert copied.hardware == raised.hardware
    assert (version(raised), raised.hardware.tcb_floors) == (2, {"Genoa": {"snp": 28}})

    trial = issue(site, image=None, **SIMULATED).license_id
    with pytest.raises(semiopen.LicenseError, match="simulated licence checks no image"):
        site.builder.renew(trial, image=site.image)
    assert issue(site, like=trial, tee="sev-snp").hardware == issue(site).hardware


def test_a_request_gives_its_machine_and_never_its_measurement(site, genoa):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The machine in")
        policy = issue(
            site, machines=[request_file(site, genoa, launch_digest(site.image))]
        ).hardware
    assert (policy.chip_ids, policy.tcb_floors["Genoa"]["bootloader"]) == ([CHIP_ID], 4)
    path = request_file(site, genoa, launch_digest(site.image, vcpus=3))
    path.write_text(path.read_text(), "utf-16", newline="\r\n")
    with pytest.warns(semiopen.SemiOpenWarning, match="would refuse.*the VM had 3 vCPUs"):
        assert issue(site, machines=[path]).hardware == policy


def test_a_request_that_names_no_processor_takes_it_from_its_certificates(site, genoa, sample):
    path, real = request_file(site, genoa, "11" * 48), sample("snp/milan-v2")
    request = Asker(site, site.issue()[1]).request().request

    def products(**evidence):
        changed = request.evidence.model_copy(update=evidence)
        path.write_bytes(request.model_copy(update={"evidence": changed}).to_bytes())
        listed = [real.expected["measurement"]]
        terms = issue(site, image=None, tee="sev-snp", measurements=listed, machines=[path])
        return [*terms.hardware.tcb_floors]

    with pytest.raises(semiopen.SemiOpenError, match="from a simulated enclave"):
        products()
    assert "proves nothing" in semiopen.verify_evidence(path).failures[0]
    with pytest.raises(semiopen.FormatError, match="names no processor"):
        products(tee="sev-snp", report=real.data)
    table = certificate_table(ask=real.inputs["chain"].read_bytes())
    with pytest.warns(semiopen.SemiOpenWarning, match="The licence admits"):
        assert products(tee="sev-snp", report=real.data, certificates=table) == ["Milan"]


def test_verify_takes_a_request_and_explains_a_mismatch(site, genoa):
    def failures(path, *more):
        result = run(site, "evidence", "verify", path, "--json", *more)
        found = json.loads(result.stdout)["failures"]
        assert result.exit_code == bool(found)
        return " ".join(found)

    path = request_file(site, genoa, launch_digest(site.image))
    assert failures(path) == failures(path, "--image", site.image) == ""
    slip = request_file(site, genoa, launch_digest(site.image, cpu="EPYC-Rome"))
    assert "the processor model was EPYC-Rome" in failures(slip, "--image", site.image)
    fields = json.loads(path.read_text())
    fields["claims"]["unused_tokens"] += 1
    path.write_text(json.dumps(fields))
    assert failures(path) == "The evidence does not bind the request's claims."
    bare = request_file(site, genoa, "11" * 48, with_table=False)
    assert "No VCEK certificate" in failures(bare)


def test_the_commands(site):
    output = site.new_path("license")
    shown = run(
        site,
        *("license", "issue", site.package, "-o", output, "--customer", "Acme"),
        *("--expires", "9d", "--tokens", "1M", "--image", site.image, "--rtmr0", RTMR0),
        "--forbid-smt",
    ).stdout
    terms = read_license(output).terms
    assert terms.hardware == issue(site, rtmr0=RTMR0, forbid_smt=True).hardware
    assert "Genoa, Turin, TDX" in shown
    renewed = run(site, "license", "renew", terms.license_id, "--image", site.update, "--json")
    assert launch_digest(site.update) in json.loads(renewed.stdout)["hardware"]["measurements"]
    assert "-o writes them a fresh file" in renewed.stderr


@pytest.mark.system
def test_a_built_image_is_licensed_under_its_own_root(
    image, image_home, source, tmp_path, monkeypatch
):
    monkeypatch.setenv("SEMIOPEN_HOME", str(shutil.copytree(image_home, tmp_path / "home")))
    folder = semiopen.pack(source, tmp_path / "package", layers=2, onnx=False).output
    package = semiopen.inspect(folder).package_id  # By its id it needs no graph, which takes time.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(admits|image.json)")
        state = semiopen.Licensing().issue(package, tmp_path / "acme.json", image=image, **USUAL)
    assert launch_digest(image) in state.terms.hardware.measurements
