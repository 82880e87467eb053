"""Version 2 of the terms and of a machine file: this code reads them, and release 0.1.0 refuses."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

import semiopen
from semiopen.formats.licensing.license import read_license
from semiopen.formats.tee.hardware_policy import Machine
from support.paths import TESTS

RELEASE = TESTS / "vectors/release-0.1"
SAMPLES = TESTS / "vectors/policy-v2"
# The released enclave reads terms with the very module that the released broker uses.
READ = """
import sys
sys.path.insert(0, "semiopen-enclave/app")
from semiopen.formats.license import read_license
for path in sys.argv[1:]:
    try:
        print(read_license(path).terms.hardware.tcb_floors["Turin"]["snp"])
    except Exception as error:
        print(type(error).__name__)
"""


def test_the_samples_are_read_and_written_back_unchanged():
    license = read_license(SAMPLES / "license.json")
    assert license.terms.to_bytes() == license.envelope.unverified_payload
    policy = license.terms.hardware
    assert (policy.mitigation_bits["Turin"], policy.platform_bits["Turin"]) == ([0], [5])
    assert policy.variant_floors["Turin"]["00b00f21"] == {"microcode": 81}
    assert policy.forbids_smt
    data = (SAMPLES / "machine.json").read_bytes()
    machine = Machine.parse(data, "It")
    assert machine.to_bytes(indent=2) == data
    assert (machine.variant, machine.mitigation_bits) == ("00b00f21", [0, 1])
    assert machine.firmware_failures(policy) == machine.platform_failures(policy) == []
    with pytest.raises(semiopen.FormatError, match="version 1 lacks"):
        Machine.from_fields(json.loads(data) | {"format_version": 1}, "It")


@pytest.mark.filterwarnings("ignore:With 1 layer of these weights")
def test_the_release_reads_the_older_options_and_refuses_each_new_term(tmp_path):
    home = shutil.copytree(RELEASE / "home", tmp_path / "home")
    for path in (home, *home.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    with tarfile.open(RELEASE / "enclave.tar.xz") as bundle:
        bundle.extractall(tmp_path, filter="data")
    usual = {"customer": "Acme", "expires": "1d", "tokens": 1, "tee": "sev-snp"}
    usual |= {"measurements": ["11" * 48], "machines": [SAMPLES / "machine.json"]}
    floors = ("Turin:mitigations=1", "Turin:platform=32", "Turin/00b00f21:microcode=81")
    cases = [{}, {"strict": True}, {"forbid_smt": True}, *({"tcb_floors": [f]} for f in floors)]
    paths = [tmp_path / f"{number}.json" for number in range(len(cases))]
    for path, terms in zip(paths, cases, strict=True):
        semiopen.Licensing(home).issue(RELEASE / "package", path, **usual | terms)
    command = [sys.executable, "-I", "-B", "-c", READ, *paths]
    said = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert said == ["5", *["NewerFormatError"] * 5]
