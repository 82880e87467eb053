"""FP8 and MXFP4 checkpoints, laid out as they are released, against the stock loader."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import semiopen
from support.engines import opened
from support.quantised import CASES, as_fp8, save_quantised
from support.tiny import generated, left_padded, prompts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=CASES)
def packed(request, vendor_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    source = save_quantised(folder / request.param, *CASES[request.param])
    package = semiopen.pack(source, folder / "package", layers=2).output
    return source, package, semiopen.SemiOpenModel.from_pretrained(package)


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def test_every_tensor_stays_byte_for_byte_on_its_own_side(packed):
    source, package, _ = packed
    shipped, sealed = load_file(package / "model-00001-of-00001.safetensors"), opened(package)
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.startswith(("model.layers.0.", "model.layers.1.")):
            assert name not in shipped
            assert bytes(sealed[name].data) == as_bytes(tensor)
        else:
            assert (shipped[name].dtype, as_bytes(shipped[name])) == (
                tensor.dtype,
                as_bytes(tensor),
            )
    assert semiopen.inspect(package).needs == ["dequantising"]


@pytest.mark.parametrize("dtype", ["auto", torch.float32])
def test_the_answer_is_the_stock_loaders(packed, dtype):
    source, package, _ = packed
    stock = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    stitched = semiopen.SemiOpenModel.from_pretrained(package, dtype=dtype)
    torch.testing.assert_close(stitched(prompts()).logits, stock(prompts()).logits)
    assert generated(stitched, left_padded()) == generated(stock, left_padded())


def test_a_fine_tune_is_saved_dequantised_and_loads_again(packed, tmp_path):
    model = semiopen.SemiOpenModel.from_pretrained(packed[1])
    model(prompts(), labels=prompts()).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path / "tuned")
    again = semiopen.SemiOpenModel.from_pretrained(tmp_path / "tuned", allow_derived=True)
    assert again(prompts()).logits.equal(model(prompts()).logits)
    assert not again(prompts()).logits.equal(packed[2](prompts()).logits)


@pytest.mark.parametrize("other_name", ["2.mlp.up_proj.weight_scale", "2.elsewhere"])
def test_weights_without_scales_that_the_loader_reads_are_refused(tmp_path, other_name):
    def losing_scales(name, weight):
        own_name = "2.mlp.up_proj.weight_scale_inv"
        return {k.replace(own_name, other_name): v for k, v in as_fp8(name, weight).items()}

    source = save_quantised(tmp_path / "source", "llama", losing_scales, CASES["fp8"][2])
    with pytest.raises(semiopen.UnsupportedModelError, match=r"2\.mlp\.up_proj.*no scales"):
        semiopen.pack(source, tmp_path / "package", layers=1)


def test_a_quantiser_that_needs_another_library_is_refused(tmp_path):
    settings = {"quant_method": "compressed-tensors"}
    source = save_quantised(tmp_path / "source", "llama", as_fp8, settings)
    with pytest.raises(semiopen.UnsupportedModelError, match="quantised by compressed-tensors"):
        semiopen.plan_pack(source, tmp_path / "package")
