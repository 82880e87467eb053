import errno
from pathlib import PurePath

import pytest

from semiopen.formats.errors import EnclaveError
from semiopen.runtime.enclave.attestation import machine, tsm
from semiopen.runtime.enclave.attestation.machine import collect_evidence, look_at_machine
from semiopen.runtime.enclave.attestation.tsm import TsmAttester, tee_answers
from semiopen.vendor_sdk.evidence.from_file import verify_evidence
from semiopen.vendor_sdk.evidence.policy import PolicyFailures, policy_failures
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy
from support.fake_amd import MEASUREMENT
from support.fake_tsm import FakeTdxTsm, FakeTsm

NOW = 1_780_272_000
DATA = bytes(range(64))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(tsm, "_RETRY_PAUSES", (0, 0, 0))


@pytest.mark.parametrize("floor", [0, 2])
def test_snp_evidence_verifies_at_the_lowest_vmpl(amd, verifier, floor):
    files = FakeTsm(amd, privlevel_floor=floor)
    attester = TsmAttester(files=files)
    appraisal = verifier.appraise(attester.attest(DATA), NOW)
    assert (attester.tee, appraisal.failures) == ("sev-snp", [])
    assert (appraisal.report_data, appraisal.vmpl) == (DATA.hex(), floor)
    assert files.entries == {}


def test_tdx_evidence_is_the_bare_quote(sample):
    real = sample("tdx/v4-uptodate")
    evidence = TsmAttester(FakeTdxTsm(real.data)).attest(
        bytes.fromhex(real.expected["report_data"])
    )
    assert (evidence.tee, evidence.report, evidence.certificates) == ("tdx", real.data, b"")


def test_passing_faults_and_races_are_retried(amd):
    files = FakeTsm(amd)
    files.errors, files.races = [errno.EBUSY, errno.ETIMEDOUT], 1
    assert DATA in TsmAttester(files).attest(DATA).report
    assert (files.errors, files.races, files.entries) == ([], 0, {})


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"races": 4}, "Another process"),
        ({"errors": [errno.EIO] * 4}, "quote generation service"),
        ({"errors": [errno.ETIMEDOUT, errno.ENOTTY]}, "timed out. Restart the VM"),
        ({"errors": [errno.EFBIG]}, "too large"),
        ({"errors": [errno.EACCES]}, "Run as root"),
        ({"fields": {"patches": {0x50: bytes(64)}}}, "does not hold the data"),
        ({"provider": b"arm_cca_guest\n"}, "arm_cca_guest"),
    ],
)
def test_a_lasting_fault_is_named(amd, fault, cause):
    files = FakeTsm(amd)
    vars(files).update(fault)
    with pytest.raises(EnclaveError, match=cause):
        TsmAttester(files).attest(DATA)
    assert files.entries == {}


def test_short_report_data_is_refused(amd):
    with pytest.raises(EnclaveError, match="64 bytes"):
        TsmAttester(FakeTsm(amd)).attest(DATA[:32])


def test_a_machine_without_the_interface_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(tsm, "_REPORTS", tmp_path / "report")
    assert not tee_answers(tsm.KERNEL_FILES)
    with pytest.raises(EnclaveError, match=r"Linux 6\.7"):
        collect_evidence()


def test_kernel_files_lie_under_the_report_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tsm, "_REPORTS", tmp_path)
    tsm.KERNEL_FILES.mkdir(PurePath("entry"))
    tsm.KERNEL_FILES.write(PurePath("entry/inblob"), DATA)
    assert not tee_answers(tsm.KERNEL_FILES)  # The folder is there, with no driver behind it.
    assert (tmp_path / "entry/inblob").read_bytes() == DATA
    assert tsm.KERNEL_FILES.read(PurePath("entry/inblob")) == DATA


def test_a_collected_machine_passes_the_policy_made_from_it(amd, verifier, tmp_path):
    files = FakeTsm(amd, launch_tcb={"snp": 20, "microcode": 230})
    document = look_at_machine(files).machine.to_bytes()
    assert MEASUREMENT.encode() not in document
    (tmp_path / "machine").write_bytes(document)
    options = HardwareOptions([MEASUREMENT], machines=[tmp_path / "machine"])
    policy = build_policy(["sev-snp"], options)
    assert policy.tcb_floors == {"Milan": {"bootloader": 4, "tee": 1, "snp": 20, "microcode": 219}}
    appraisal = verifier.appraise(TsmAttester(files).attest(DATA), NOW)
    assert policy_failures(appraisal, policy) == PolicyFailures([], [], [])


def test_a_version_2_report_takes_its_product_from_the_cpu(amd, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CPUINFO", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text("cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: EPYC\n")
    assert look_at_machine(FakeTsm(amd, version=2)).machine.product == "Genoa"
    (tmp_path / "cpuinfo").write_text("cpu family\t: 23\nmodel\t\t: 1\n")
    with pytest.raises(EnclaveError, match="family 0x17"):
        look_at_machine(FakeTsm(amd, version=2))


@pytest.mark.parametrize("name", ["tdx/v4-uptodate", "tdx/v5-old-tcb", "tdx/v4-debug"])
def test_a_tdx_machine_is_read_as_the_verifier_reads_it(sample, name):
    real = sample(name)
    described = look_at_machine(FakeTdxTsm(real.data)).machine
    assert (described.tee, described.chip_id) == ("tdx", real.expected["ppid"])
    appraisal = verify_evidence(real.file, **real.options)
    assert described.tcb == appraisal.reported_tcb
    assert machine.look_at_machine(FakeTdxTsm(real.data)).measurement == appraisal.measurement


@pytest.mark.parametrize(
    ("number", "answers"), [(errno.ENXIO, False), (errno.EACCES, False), (errno.ENOMEM, True)]
)
def test_a_tee_is_ruled_out_only_by_errors_that_a_host_cannot_cause(amd, number, answers):
    files = FakeTsm(amd)
    files.errors = [errno.ETIMEDOUT] * 9  # The host holds back every report.
    assert tee_answers(files)

    def refuse(path):
        raise OSError(number, "")

    files.mkdir = refuse
    assert tee_answers(files) == answers
