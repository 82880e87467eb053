import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.paths import ROOT

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/rank_collapse.py")))


def torch_layer(x, q, k, norm):
    singular = torch.linalg.svdvals(x)
    unit = x / (singular[0] if norm == "spectral" else singular.norm())
    return x + scaled_dot_product_attention((unit @ q)[None], (unit @ k)[None], x[None])[0]


@pytest.mark.parametrize("norm", ["frobenius", "spectral"])
def test_the_layer_and_the_stack_match_torchs_attention(norm):
    rng = np.random.default_rng(0)
    # Large weights keep attention far from uniform, and d_Q differs from the width.
    x, weights = rng.normal(size=(5, 7)), rng.normal(scale=4, size=(3, 2, 7, 3))
    states = [torch.tensor(x)]
    for q, k in torch.tensor(weights):
        states.append(torch_layer(states[-1], q, k, norm))
    np.testing.assert_allclose(example.layer(x, *weights[0], norm), states[1], atol=1e-12)
    direction = states[-1] / states[-1].norm()
    np.testing.assert_allclose(example.forward(x, weights, norm), direction, atol=1e-12)


def test_uniform_attention_collapses_at_the_rate_worked_out_by_hand():
    # The mean (3, 0) doubles in each layer, and the deviations (0, ±4) stay as they are.
    x = np.array([[3.0, 4.0], [3.0, -4.0]])
    output = example.forward(x, np.zeros((10, 2, 2, 2)), "frobenius")
    assert example.spread(output) == pytest.approx(4 / np.hypot(3 * 2**10, 4))


@pytest.mark.parametrize(
    ("spreads", "words"),
    [
        ([[1, 1], [1, 1], [1, 1], [1, 1]], "No collapse is seen"),
        ([[0, 0], [0, 0], [0, 0], [0, 0]], "without the perturbation"),
        ([[1, 1], [0, 0], [0, 0], [0, 0]], "no more seeds than a late one"),
        ([[1, 1], [0, 1], [1, 1], [1, 1]], "some seeds only"),
        ([[1, 1], [0, 0], [0, 0], [0, 1], [0, 0], [1, 1]], "up to 2 collapses every seed"),
    ],
)
def test_the_finding_follows_the_numbers(spreads, words):
    assert words in example.finding(np.array(spreads))


@pytest.mark.parametrize(
    ("noise", "words"), [("0.01", "collapses every seed"), ("0", "No collapse is seen")]
)
def test_only_the_balanced_stack_needs_an_error_to_collapse(capsys, noise, words):
    example.main(["--seeds", "2", "--noise", noise])
    random, balanced = capsys.readouterr().out.split("balanced stack")
    assert "without the perturbation" in random
    assert words in balanced
