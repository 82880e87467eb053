"""The benchmark behind docs/results/families.md must notice a fault, and outlive it."""

import subprocess
import sys

import pytest

from support.paths import ROOT

SCRIPT = """
import os, time
from benchmarks.families import isolation, sealed, trial

def with_scaled_logits(packed):
    model = load(packed)
    model.lm_head.weight.data *= 1.01
    return model

def report(loader):
    sealed._load = loader
    outcome = trial.try_family("llama", ["torch"], 2, verbose=False).outcomes["torch"]
    print(outcome.verdict, outcome.reason)

load = sealed._load
trial.warm_up(["torch"])
report(with_scaled_logits)
report(lambda packed: os._exit(3))
report(load)
isolation.SECONDS = 0.1
try:
    isolation.in_fork(lambda: time.sleep(600), verbose=False)
except isolation.StepFailed as failure:
    print(failure)
"""


@pytest.mark.system
def test_a_wrong_answer_a_crash_and_a_hang_are_each_reported():
    run = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.splitlines() == [
        "WRONG The greedy logits differ by 1.0e-02 of the largest.",
        "CRASHED Its process ended with status 3.",
        "stock tokens ",
        "It took over 0.1 s.",
    ], run.stderr
