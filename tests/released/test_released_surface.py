"""Every name, parameter, command and flag that a release offered is still offered."""

import copy
import json
import subprocess
import sys
import tarfile
from functools import partial

import pytest

import semiopen
from support import surface
from support.paths import TESTS

RELEASES = sorted(TESTS.glob("vectors/release-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def released(release):
    return json.loads((release / "surface.json").read_text())


def test_nothing_is_lost(released):
    assert surface.losses(released, surface.describe()) == []


def test_each_kind_of_loss_would_be_seen(released):
    later = copy.deepcopy(released)
    del later["functions"]["semiopen.rekey"], later["commands"]["semiopen pack"]["--onnx"]
    later["classes"]["semiopen.MissingKeyError"]["bases"].remove("KeyStoreError")
    later["commands"]["semiopen run"]["--license"]["required"] = True
    later["functions"]["semiopen.reseal"].reverse()
    later["functions"]["semiopen.sign"].pop()
    assert surface.losses(released, later) == [
        "semiopen pack: lacks --onnx",
        "semiopen run: now requires --license",
        "semiopen.MissingKeyError: lacks KeyStoreError",
        "semiopen.rekey is gone",
        "semiopen.reseal: its positional parameters have moved",
        "semiopen.sign: lacks passphrase_file",
    ]


def test_keywords_that_no_signature_shows_are_still_taken(released, tmp_path):
    """A call gets as far as looking for its folder only once it has accepted its keywords."""
    hub, audit = released["keywords"]["hub"], released["keywords"]["audit"]
    for function in (
        *(semiopen.inspect, semiopen.verify, semiopen.select, semiopen.plan_pack, semiopen.Chat),
        semiopen.SemiOpenModel.from_pretrained,
        partial(semiopen.audit, **audit),
        partial(semiopen.study, "depth", **audit),
        partial(semiopen.pack, **audit | {"max_recovery": 0.5}),
    ):
        with pytest.raises(semiopen.SourceError, match="There is no folder"):
            function(tmp_path / "absent", **hub)


def test_a_bundle_keeps_its_flags(release, package, tmp_path):
    def flags(archive, name):
        with tarfile.open(archive) as bundle:
            bundle.extractall(tmp_path / name, filter="data")
        command = [sys.executable, "-I", "-B", tmp_path / name / "semiopen-enclave/app", "--help"]
        words = subprocess.check_output(command, text=True).split()
        return {word for word in words if word.startswith("--")}

    new = semiopen.bundle_enclave(tmp_path / "new.tar").output
    assert {"--license"} < flags(release / "enclave.tar.xz", "old") <= flags(new, "new")
