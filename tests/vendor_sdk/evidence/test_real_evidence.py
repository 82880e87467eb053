import json
import subprocess
import sys
import warnings

import pytest

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import HardwarePolicy
from semiopen.vendor_sdk.evidence.from_file import verify_evidence
from semiopen.vendor_sdk.evidence.policy import policy_failures
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy
from semiopen.vendor_sdk.evidence.tdx import quote_checks

GENUINE = ["snp/milan-v2", "snp/milan-v3-vlek", "snp/genoa-v3", "snp/turin-v5"]
REPORTS = [*GENUINE, "snp/milan-v2-debug"]
QUOTES = ["tdx/v4-uptodate", "tdx/v5-old-tcb", "tdx/v4-debug"]
# In a version 4 quote: header and body; signature and its key; the quoting enclave's report,
# signature and authentication data. The gaps are lengths and type tags, which nothing signs.
SIGNED_IN_QUOTE = [*range(632), *range(636, 764), *range(770, 1252)]


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]


def test_no_sample_is_left_out(shared):
    assert set(json.loads((shared / "evidence/expected.json").read_text())) == {*REPORTS, *QUOTES}


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_gives_its_expected_result(sample, name):
    real = sample(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # AMD's serial of 0 must not reach the user as a warning.
        appraisal = verify_evidence(real.file, **real.options)
    for fact in ("product", "measurement", "report_data", "chip_id", "vmpl", "reported_tcb"):
        assert getattr(appraisal, fact) == real.expected[fact]
    assert ["debugging" in f for f in appraisal.failures] == [True] * real.expected["debug"]


@pytest.mark.parametrize("name", QUOTES)
def test_a_quote_gives_its_expected_result(sample, name):
    real = sample(name)
    expected = real.expected
    appraisal = verify_evidence(real.file, **real.options)
    registers = [expected[key] for key in ("mr_td", "rt_mr0", "rt_mr1", "rt_mr2")]
    assert appraisal.measurement == ":".join(registers)
    assert appraisal.report_data == expected["report_data"]
    if "error" in expected:
        assert expected["error"].removeprefix("Verification failed: ") in appraisal.failures[0]
    else:
        assert appraisal.ok
        assert (appraisal.tdx_status, appraisal.chip_id) == (expected["status"], expected["ppid"])


@pytest.mark.parametrize("name", GENUINE)
def test_every_changed_byte_of_a_report_is_refused(sample, name, verifier, tmp_path):
    real = sample(name)
    real.drop_into(tmp_path)

    def passes(report):
        return verifier.appraise(Evidence(tee="sev-snp", report=report), real.at).ok

    assert passes(real.data)
    assert [at for at in range(len(real.data)) if passes(flipped(real.data, at))] == []
    assert not passes(real.data + b"\0")
    assert not passes(real.data[:-1])


def test_every_changed_signed_byte_of_a_quote_is_refused(sample, verifier, tmp_path):
    real = sample("tdx/v4-uptodate")
    real.drop_into(tmp_path)

    def passes(quote):
        return verifier.appraise(Evidence(tee="tdx", report=quote), real.at).ok

    assert passes(real.data)
    assert [at for at in SIGNED_IN_QUOTE if passes(flipped(real.data, at))] == []


def test_every_changed_byte_of_a_vcek_is_refused(sample, verifier, tmp_path):
    real = sample("snp/turin-v5")
    real.drop_into(tmp_path)
    vcek, evidence = real.inputs["cert"].read_bytes(), Evidence(tee="sev-snp", report=real.data)

    def passes(certificate):
        (tmp_path / "amd/cert.der").write_bytes(certificate)
        return verifier.appraise(evidence, real.at).ok

    assert passes(vcek)
    assert [at for at in range(len(vcek)) if passes(flipped(vcek, at))] == []


@pytest.mark.parametrize(
    ("name", "at", "cause"),
    [
        ("snp/milan-v3-vlek", 1_780_272_000, "SEV-VLEK expired on 2025-12-10"),
        ("snp/genoa-v3", 1_748_736_000, "SEV-VCEK is not valid until 2026-02-05"),
        ("tdx/v4-uptodate", 1_752_919_235, "expired"),
        ("tdx/v4-uptodate", 1_750_329_146, "does not verify"),
        ("tdx/v4-uptodate", -1, "does not verify"),
    ],
)
def test_evidence_is_refused_outside_its_dates(sample, name, at, cause):
    real = sample(name)
    (failure,) = verify_evidence(real.file, **real.inputs, at=at).failures
    assert cause in failure.lower() or cause in failure


@pytest.mark.parametrize(
    ("name", "kind", "donor", "cause"),
    [
        ("snp/milan-v2", "chain", "snp/genoa-v3", "pinned AMD root"),
        ("snp/milan-v2", "cert", "snp/milan-v2-debug", "No VCEK certificate for this chip"),
        ("snp/milan-v3-vlek", "cert", "snp/milan-v2", "No VLEK"),
        ("tdx/v4-uptodate", "collateral", "tdx/v5-old-tcb", "does not verify"),
    ],
)
def test_another_machines_papers_are_refused(sample, name, kind, donor, cause):
    real = sample(name)
    options = real.options | {kind: sample(donor).inputs[kind]}
    (failure,) = verify_evidence(real.file, **options).failures
    assert cause in failure


@pytest.mark.parametrize("name", ["snp/genoa-v3", "tdx/v4-uptodate"])
def test_evidence_alone_is_refused(sample, name):
    (failure,) = verify_evidence(sample(name).file).failures
    assert failure.startswith("No ")


def test_the_vlek_sample_needs_a_policy_with_its_vmpl(sample):
    real = sample("snp/milan-v3-vlek")
    measurements = [real.expected["measurement"]]

    def failures(**fields):
        policy = HardwarePolicy(measurements=measurements, **fields)
        return verify_evidence(real.file, **real.options, policy=policy).failures

    assert failures() == ["The report's VMPL is 1, not 0."]
    assert failures(vmpl=1) == []
    assert len(failures(vmpl=1, chip_ids=[real.expected["chip_id"]])) == 1


@pytest.mark.parametrize("register", range(4))
def test_a_tdx_policy_pins_each_register(sample, register):
    real = sample("tdx/v4-uptodate")
    appraisal = verify_evidence(real.file, **real.options)
    registers = appraisal.measurement.split(":")
    registers[register] = "0" * 96
    near_misses = [":".join(registers), real.expected["mr_td"]]
    (failure,) = policy_failures(appraisal, HardwarePolicy(measurements=near_misses)).measurement
    assert ("Only its RTMR 0 differs" in failure) == (register == 1)
    exact = HardwarePolicy(measurements=[appraisal.measurement], chip_ids=[real.expected["ppid"]])
    assert verify_evidence(real.file, **real.options, policy=exact).ok


@pytest.mark.parametrize(
    ("status", "can_be_permitted"),
    [
        ("OutOfDate", True),
        ("TDRelaunchAdvised", True),
        ("TDRelaunchAdvisedConfigurationNeeded", True),
        ("Revoked", False),
    ],
)
def test_a_weak_tdx_status_is_refused(sample, monkeypatch, status, can_be_permitted):
    class Verified:  # No public quote has such a status, so the library's verdict is replaced.
        ppid, advisory_ids = bytes(range(16)), ("INTEL-SA-00837",)

    Verified.status = status
    monkeypatch.setattr(quote_checks._dcap_qvl(), "verify", lambda *_: Verified)
    real = sample("tdx/v4-uptodate")
    appraisal = verify_evidence(real.file, **real.options)
    assert f"status is {status}" in appraisal.failures[-1]
    assert ("start the VM again" in appraisal.failures[-1]) == ("Relaunch" in status)
    terms = {"measurements": [appraisal.measurement], "tdx_statuses": [status]}
    typed = can_be_permitted and build_policy(["tdx"], HardwareOptions(**terms))
    lenient = typed or HardwarePolicy(**terms)
    assert verify_evidence(real.file, **real.options, policy=lenient).ok == can_be_permitted


def test_a_migratable_td_is_named_as_such(sample, tmp_path):
    real = sample("tdx/v4-uptodate")
    quote = bytearray(real.data)
    quote[48 + 120 + 3] |= 0x20
    (tmp_path / "quote").write_bytes(quote)
    assert "migration" in verify_evidence(tmp_path / "quote", **real.options).failures[-1]


def test_an_sgx_quote_is_refused(sample, verifier):
    real = sample("tdx/v4-uptodate")
    signature = real.data[636:764] + real.data[770:]
    header = b"\x03\x00\x02\x00" + bytes(4) + real.data[8:48]
    quote = header + bytes(384) + len(signature).to_bytes(4, "little") + signature
    (failure,) = verifier.appraise(Evidence(tee="tdx", report=quote), real.at).failures
    assert "SGX enclave" in failure


def test_an_sgx_report_under_a_tdx_header_is_refused(sample, verifier):
    real = sample("tdx/v5-old-tcb")
    sgx_body = (1).to_bytes(2, "little") + (384).to_bytes(4, "little") + bytes(384)
    quote = real.data[:48] + sgx_body + real.data[54 + 648 :]
    (failure,) = verifier.appraise(Evidence(tee="tdx", report=quote), real.at).failures
    assert "no report of a TDX guest" in failure


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_collateral_may_be_saved_in_any_unicode_encoding(sample, tmp_path, encoding):
    real, path = sample("tdx/v4-uptodate"), tmp_path / "collateral.json"
    path.write_text(real.inputs["collateral"].read_text(), encoding)
    assert verify_evidence(real.file, collateral=path, at=real.at).failures == []


def test_collateral_that_repeats_a_key_is_refused(sample, tmp_path):
    real, path = sample("tdx/v4-uptodate"), tmp_path / "collateral.json"
    path.write_text(real.inputs["collateral"].read_text().replace("{", '{"tcb_info": "",', 1))
    (failure,) = verify_evidence(real.file, collateral=path, at=real.at).failures
    assert "repeats" in failure


def test_tdx_without_its_extra_says_what_to_install(sample, verifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "dcap_qvl", None)
    real = sample("tdx/v4-uptodate")
    with pytest.raises(SemiOpenError, match=r"semiopen\[tdx\]"):
        verify_evidence(real.file, **real.options)
    (failure,) = verifier.appraise(Evidence(tee="tdx", report=real.data), real.at).failures
    assert "semiopen[tdx]" in failure


def test_verifying_loads_no_heavy_library():
    script = """
import sys, semiopen.vendor_sdk.evidence.from_file, semiopen.runtime.enclave.attestation.machine
print({"torch", "transformers", "dcap_qvl"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
