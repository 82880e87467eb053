"""FP8 and MXFP4 checkpoints, laid out as they are released, against the stock loader."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import semiopen
from support.engines import opened
from support.released_shapes import RELEASED
from support.tiny import generated, left_padded, prompts, save_model

pytestmark = pytest.mark.slow

_BLOCK = 16
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}


def as_fp8(name, weight):
    """As Qwen's and DeepSeek's: a scale for each block of a projection, experts one by one."""
    if not name.endswith("_proj.weight"):
        return {name: weight}
    blocks = weight.float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def as_fp8_by_tensor(name, weight):
    """As Mistral's: one scale for a whole projection, and one for its input."""
    if not name.endswith("_proj.weight"):
        return {name: weight}
    scale = weight.abs().max() / 448
    return {
        name: (weight / scale).to(torch.float8_e4m3fn),
        f"{name}_scale_inv": scale,
        name.replace("weight", "activation_scale"): torch.tensor(0.5),
    }


def as_mxfp4(name, weight):
    """As gpt-oss's: 32 four-bit values of the fused experts share a power of two."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    shape = (experts, outputs, inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(121, 125, shape, dtype=torch.uint8),
    }


CASES = {
    "fp8": ("qwen3_moe", as_fp8, {**_FP8, "weight_block_size": [_BLOCK] * 2}),
    "fp8 by tensor": (
        "llama",
        as_fp8_by_tensor,
        {**_FP8, "activation_scheme": "static", "weight_block_size": None},
    ),
    "mxfp4": ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": []}),
}


def save_quantised(folder, family, quantise, settings):
    save_model(folder, family, torch.bfloat16, **RELEASED.get(family, {}))
    plain = load_file(folder / "model.safetensors")
    stored = {k: v for name, weight in plain.items() for k, v in quantise(name, weight).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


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
