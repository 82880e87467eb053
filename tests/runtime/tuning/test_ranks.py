"""Two CPU ranks under torchrun train as one rank does, and as the stock model does."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from semiopen import SemiOpenModel
from support.deployment import Server
from support.ranks import STEPS, with_loop, with_trainer
from support.tiny import prompts
from support.torchrun import two_ranks

pytestmark = pytest.mark.slow

SEALED = ("model.layers.0.", "model.layers.1.")
FROZEN = ("model.embed_tokens.", *SEALED)
CLOSE = {"atol": 1e-4, "rtol": 0}

each_layout = pytest.mark.parametrize("layout", ["own", "shared"])


@pytest.fixture(scope="module")
def run(package, vendor_home, tmp_path_factory):
    """The folder of one launch. Starting ranks is slow, so it holds every scenario."""
    folder = tmp_path_factory.mktemp("ranks")
    file = folder / "enclave.json"
    serve = ("enclave", "serve", package, "--connection-file", file, "--listen", "127.0.0.1:0")
    enclave = Server(folder, vendor_home, serve)
    log = folder / "torchrun.log"
    try:
        with two_ranks(log, "ranks", package, file, folder) as launcher:
            enclave.ready()
            assert launcher.wait(600) == 0, log.read_text() + enclave.log
    finally:
        enclave.kill()
    return folder


def frozen_stock(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(FROZEN))
    return model


@pytest.fixture(scope="module")
def one_rank(source, package, model, tmp_path_factory):
    """For each recipe, the results of the stitched model and of the stock one."""
    results = {"trainer": [], "loop": []}
    for load in (lambda: SemiOpenModel.from_pretrained(package), lambda: frozen_stock(source)):
        results["trainer"].append(with_trainer(load(), tmp_path_factory.mktemp("one-rank")))
        looped = load()
        results["loop"].append({"losses": with_loop(looped), **looped.state_dict()})
    return results


def open_part(result):
    return {name: value for name, value in result.items() if not name.startswith(SEALED)}


@each_layout
@pytest.mark.parametrize(
    ("scenario", "recipe"), [("ddp", "trainer"), ("resumed", "trainer"), ("fsdp", "loop")]
)
def test_each_rank_ends_with_the_losses_and_weights_of_one_rank(
    run, one_rank, stock, layout, scenario, recipe
):
    for rank in range(2):
        result = load_file(run / f"{layout}-{scenario}-{rank}.safetensors")
        assert len(result["losses"]) == STEPS
        for expected in one_rank[recipe]:
            torch.testing.assert_close(result, open_part(expected), **CLOSE)
        for name, before in open_part(stock.state_dict()).items():
            assert torch.allclose(result[name], before, **CLOSE) == name.startswith(FROZEN), name


@each_layout
def test_resuming_repeats_no_step(run, layout):
    assert [path.name for path in (run / layout / "resumed").iterdir()] == [f"checkpoint-{STEPS}"]


@each_layout
@pytest.mark.parametrize(
    ("saved", "recipe"), [(f"ddp/checkpoint-{STEPS}", "trainer"), ("fsdp", "loop")]
)
def test_what_two_ranks_save_loads_with_the_tuned_stock_logits(
    run, one_rank, source, layout, saved, recipe
):
    tuned = frozen_stock(source)
    tuned.load_state_dict({name: one_rank[recipe][1][name] for name in tuned.state_dict()})
    reloaded = SemiOpenModel.from_pretrained(run / layout / saved)
    torch.testing.assert_close(reloaded(prompts()).logits, tuned(prompts()).logits, **CLOSE)


def test_ranks_given_no_enclave_start_one_each(run):
    assert len({path.read_text() for path in run.glob("enclave-?")}) == 2
