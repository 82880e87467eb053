"""What is made with the floor's transformers runs with the newest, and the other way round."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from packaging.version import Version

from support.across_versions import CASES, MIXED, make, use
from support.paths import TESTS

USES = [(case, kind) for case in CASES for kind in ("package", "fine-tune")]


@pytest.fixture(scope="module")
def answers(vendor_home, tmp_path_factory):
    """By the version that packed: the stock model's answers there, and ours with the other."""
    floor, newest = tmp_path_factory.mktemp("floor"), tmp_path_factory.mktemp("newest")
    python = os.environ["NEWEST_PYTHON"]
    make(floor)
    said = subprocess.check_output(
        [python, "-m", "support.across_versions", newest, floor, sys.executable],
        cwd=TESTS,
        text=True,
    )
    assert Version(said) > Version(transformers.__version__)
    return {
        "floor": (torch.load(floor / "expected.pt"), torch.load(newest / "found.pt")),
        "newest": (torch.load(newest / "expected.pt"), use(newest, python)),
    }


@pytest.mark.parametrize("packed_with", ["floor", "newest"])
@pytest.mark.parametrize(("case", "kind"), [*USES, (MIXED, "other enclave")])
def test_it_gives_the_stock_answers(answers, packed_with, case, kind):
    stock, ours = answers[packed_with]
    expected, found = (
        stock[case, "fine-tune" if kind == "fine-tune" else "package"],
        ours[case, kind],
    )
    assert found["tokens"] == expected["tokens"]
    torch.testing.assert_close(found["logits"], expected["logits"], atol=1e-3, rtol=0)
