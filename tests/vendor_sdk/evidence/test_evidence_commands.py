import json

import pytest
from click.testing import CliRunner

from semiopen.cli import main
from semiopen.formats.licensing.license import LicenseFile, Terms
from semiopen.formats.signing import SigningKey
from semiopen.formats.tee.hardware_policy import HardwarePolicy, Machine
from support.fake_tsm import FakeTsm
from support.paths import TESTS


def run(*arguments):
    return CliRunner().invoke(main, ["evidence", *map(str, arguments)], catch_exceptions=False)


def verify(real, *more):
    return run("verify", real.file, *(f"--{k}={v}" for k, v in real.options.items()), *more)


def write_license(path, tee, hardware):
    root, holder = SigningKey.generate(), SigningKey.generate()
    terms = Terms(
        **dict.fromkeys(["license_id", "package_id"], "0" * 32),
        **dict.fromkeys(["customer", "name", "version"], "x"),
        **dict.fromkeys(["revision", "issued_at", "expires"], 1),
        **dict.fromkeys(["tokens", "lease_tokens", "lease_seconds"], 1),
        seal_ids=["0" * 32],
        holder_key=holder.public.der,
        tees=[tee],
        hardware=hardware,
        broker=None,
        hub_revision=None,
    )
    file = LicenseFile(
        root_key=root.public.der,
        terms=root.sign(terms),
        holder_private_key=holder.private_der(),
        nonces=[],
    )
    path.write_bytes(file.to_bytes())
    return path


@pytest.mark.parametrize(
    ("name", "ok"),
    [
        ("snp/milan-v3-vlek", True),
        ("snp/milan-v2-debug", False),
        ("tdx/v4-uptodate", True),
        ("tdx/v5-old-tcb", False),
    ],
)
def test_verify_reports_and_exits(sample, name, ok):
    real = sample(name)
    as_json, as_text = verify(real, "--json"), verify(real)
    result = json.loads(as_json.stdout)
    assert as_json.exit_code == as_text.exit_code == (0 if ok else 1)
    assert (result["ok"], not result["failures"]) == (ok, ok)
    assert result["measurement"] == real.expected.get("measurement", real.expected.get("mr_td"))
    assert result["license_measurement"] == ":".join([result["measurement"], *result["rtmrs"][:3]])
    assert result["report_data"] == real.expected["report_data"]
    assert all(s in as_text.stdout for s in [result["license_measurement"], *result["failures"]])


def test_verify_applies_a_licence(sample, tmp_path):
    real = sample("snp/milan-v2")
    listed = [real.expected["measurement"]]

    def failures(tee, hardware):
        path = write_license(tmp_path / "license", tee, hardware)
        return " ".join(json.loads(verify(real, "--json", "--license", path).stdout)["failures"])

    assert failures("sev-snp", HardwarePolicy(measurements=listed)) == ""
    floor = HardwarePolicy(measurements=listed, tcb_floors={"Milan": {"snp": 24}})
    assert "snp=8, below the floor of 24" in failures("sev-snp", floor)
    assert "not sev-snp" in failures("tdx", HardwarePolicy(measurements=listed))
    assert "not sev-snp" in failures("simulated", None)


def test_a_wrong_file_is_named(sample, tmp_path):
    report, quote = sample("snp/milan-v2").file, sample("tdx/v4-uptodate").file
    (tmp_path / "hex").write_text(report.read_bytes().hex())
    for arguments, cause in [
        ([TESTS / "vectors/policy-v2/machine.json"], "machine file holds no evidence"),
        ([tmp_path / "hex"], "not hex or base64"),
        ([tmp_path / "absent"], "absent cannot be read"),
        ([report, "--cert", report], "not a certificate"),
        ([report, "--collateral", quote], "collateral is for TDX"),
        ([quote, "--crl", report], "takes collateral"),
    ]:
        result = run("verify", *arguments)
        assert result.exit_code == 1
        assert cause in result.stderr


def test_collect_writes_a_machine_file_and_overwrites_nothing(amd, tmp_path, monkeypatch):
    monkeypatch.setattr("semiopen.runtime.enclave.attestation.machine.KERNEL_FILES", FakeTsm(amd))
    path = tmp_path / "machine.json"
    assert run("collect", "-o", path).exit_code == 0
    assert Machine.parse(path.read_bytes(), "The file").chip_id == amd.chip_id
    assert run("collect").stdout == path.read_text()
    assert run("collect", "-o", tmp_path / "other.json", "--json").stdout == path.read_text()
    assert "exists" in run("collect", "-o", path).stderr
