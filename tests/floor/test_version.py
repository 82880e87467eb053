"""This run really has the oldest transformers that pyproject.toml admits."""

import subprocess
import sys
import tomllib

import pytest
import transformers
from packaging.requirements import Requirement
from packaging.version import Version

from support.paths import ROOT


@pytest.fixture(scope="module")
def floor():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (ours,) = [each for each in map(Requirement, listed) if each.name == "transformers"]
    (least,) = [each.version for each in ours.specifier if each.operator == ">="]
    return Version(least)


def test_it_is_the_floor_here(floor):
    assert Version(transformers.__version__) == floor


def test_it_is_the_floor_in_a_child_whatever_its_environment(floor):
    """Every child, the enclave among them, is started with this interpreter."""
    script = "import transformers; print(transformers.__version__)"
    said = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
    assert Version(said) == floor
