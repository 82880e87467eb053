"""A vendor's and a customer's work, for each of two environments to do with the other's files.

As a module it does both in turn, since importing torch costs more than either.
"""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers import AutoModelForCausalLM

import semiopen
from support import forking
from support.engines import load_on, pack_for
from support.released_shapes import RELEASED
from support.tiny import generated, left_padded, save_model

# Between them: windows, experts that are stacked as they load, a tied head, and a recurrence.
CASES = ["gemma2 torch", "mixtral torch", "mixtral onnx", "gpt2 torch", "qwen3_5_text torch"]
MIXED = "mixtral torch"  # Also run with its client in one environment and its enclave in the other.


@torch.no_grad()
def answer(model):
    inputs = left_padded()
    return {
        "logits": model(**inputs).logits[inputs["attention_mask"].bool()],
        "tokens": generated(model, inputs, num_beams=2),
    }


def _tuned(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".3." in name:
                parameter.mul_(1.5)
    return model


def make(folder):
    """For each case: a package, a fine-tune of it, and the stock model's answers for both."""
    expected = {}
    for case in CASES:
        (family, engine), place = case.split(), folder / case
        source = save_model(place / family, family, **RELEASED.get(family, {}))
        package = pack_for(engine, source, place / "package")
        _tuned(load_on(engine, package)).save_pretrained(place / "fine-tune")
        stock = AutoModelForCausalLM.from_pretrained(source)
        expected[case, "package"] = answer(stock)
        expected[case, "fine-tune"] = answer(_tuned(stock))
    torch.save(expected, folder / "expected.pt")


def use(folder, other_python):
    """The answers of what `make` left in `folder`."""
    found = {}
    for case in CASES:
        models = {
            kind: load_on(case.split()[1], folder / case / kind)
            for kind in ("package", "fine-tune")
        }
        found |= {(case, kind): answer(model) for kind, model in models.items()}
    del models
    with mock.patch.object(sys, "executable", other_python):
        model = semiopen.SemiOpenModel.from_pretrained(folder / MIXED / "package")
    assert model._stitch.boundary.locator.process.args[0] == other_python
    return found | {(MIXED, "other enclave"): answer(model)}


if __name__ == "__main__":
    own, others, others_python = sys.argv[1:]
    subprocess.Popen = forking.ForkedPopen
    make(Path(own))
    torch.save(use(Path(others), others_python), Path(own, "found.pt"))
    print(transformers.__version__)
