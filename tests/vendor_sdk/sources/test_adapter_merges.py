"""A merged adapter is the model that PEFT trained, or else it is refused."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMultimodalLM

import semiopen
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.sources.finding import find_source
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel
from support.adapters import edit_json, save_adapter
from support.tiny import VOCABULARY, prompts, save_model
from support.wrappers import save_wrapper

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

WEIGHTS = "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
MORE = VOCABULARY + 3
FIRST = "base_model.model.model.layers.0.self_attn.q_proj"
EMBEDDINGS = {"saving": {"save_embedding_layers": True}}

# qwen2 has biases and a tied head.
MERGES = {
    "patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"0.mlp.down_proj": 2}, "alpha_pattern": {"q_.*": 9}},
    ),
    "dora": ("llama", {"use_dora": True, "target_modules": ["q_proj", *ENDS]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "renamed head": ("gpt_neox", {"target_modules": "all-linear", "tokens": MORE}),
    "biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "torch file": ("llama", {"saving": {"safe_serialization": False}}),
    "added tokens": ("llama", {"tokens": MORE, "target_modules": ENDS}),
    "added, tied": ("qwen2", {"tokens": MORE}),
    "copies": ("qwen2", {"tokens": MORE, "modules_to_save": ["embed_tokens", "norm"]}),
    "tied copies": ("qwen2", {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "tied lora": ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "trained tokens": ("qwen2", {"trainable_token_indices": [5, 17]}),
    "added, trained": (
        "qwen2",
        {"tokens": MORE, "trainable_token_indices": [5, 260], **EMBEDDINGS},
    ),
    "head's tokens": ("llama", {"trainable_token_indices": {"lm_head": [5], "embed_tokens": [7]}}),
    "fused experts": ("mixtral", {"target_modules": "all-linear"}),
}
STAY_TIED = ("conv1d", "biases", "added, tied", "tied copies", "tied lora", "trained tokens")


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))


def merged(adapter):
    with find_source(adapter, Hub()) as found, found.open() as checkpoint:
        streamed = StreamedModel(checkpoint, dtype=checkpoint.config.dtype)
        assert not streamed.inventory.dropped
        streamed.skeleton.load(checkpoint.tensors, checkpoint.read)
    return streamed.skeleton.model


@torch.no_grad()
def assert_same_logits(model, expected):
    ids = prompts(2, 12)
    ids[0, :3] = torch.tensor([5, 7, model.config.vocab_size - 1])
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", MERGES)
def test_a_merge_equals_pefts(case, base_of, tmp_path):
    family, settings = MERGES[case]
    trained = save_adapter(tmp_path, base_of(family), **settings)
    model = merged(tmp_path)
    assert_same_logits(model, trained)
    assert model.config.tie_word_embeddings == (case in (*STAY_TIED, "added, trained"))
    if case != "tied lora":  # There, PEFT adds the one change to the one tensor twice.
        assert_same_logits(model, trained.merge_and_unload())


@pytest.mark.parametrize("end", ENDS)
def test_a_change_to_one_of_a_tied_pair_leaves_the_other_as_trained(end, base_of, tmp_path):
    trained = save_adapter(tmp_path, base_of("qwen2"), target_modules=[end])
    assert_same_logits(merged(tmp_path), trained)


def test_a_bf16_base_is_rounded_once_as_by_peft(tmp_path):
    base = save_model(tmp_path / "base", dtype=torch.bfloat16)
    expected = save_adapter(tmp_path / "adapter", base).merge_and_unload().state_dict()
    ours = merged(tmp_path / "adapter").state_dict()
    torch.testing.assert_close(ours, expected)
    # PEFT sums in float32, which can tip a few values in a million the other way.
    assert sum(int((ours[name] != value).sum()) for name, value in expected.items()) <= 3


def test_an_adapter_with_a_pair_for_each_expert(base_of, tmp_path):
    """As PEFT saved them before transformers fused its experts."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = base_of("mixtral")
    save_adapter(tmp_path, base, target_modules=["q_proj"])
    tensors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 10
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 4) / 10
    save_file(tensors, tmp_path / WEIGHTS)
    edit_json(tmp_path / "adapter_config.json", target_modules=["w1", "w2", "w3"])
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    assert_same_logits(merged(tmp_path), expected)


def test_an_adapter_on_a_wrapper_under_new_names_and_old(tmp_path):
    base, adapter = save_wrapper(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    expected = save_adapter(adapter, base, loader=AutoModelForMultimodalLM).merge_and_unload()
    tensors = load_file(adapter / WEIGHTS)
    for decoder in ("model.language_model.", "language_model.model.", "model."):
        renamed = {n.replace("model.language_model.", decoder): t for n, t in tensors.items()}
        save_file(renamed, adapter / WEIGHTS)
        with pytest.warns(semiopen.SemiOpenWarning, match="2 tensors of the adapter.*vision_tower"):
            assert_same_logits(merged(adapter), expected)


@pytest.fixture(scope="module")
def adapter(base_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, base_of("llama"))
    return folder


@pytest.fixture
def adapter_copy(adapter, tmp_path):
    for path in adapter.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 8}, "only token ids"),
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"peft_type": None}, "names no peft_type"),
        ({"task_type": "SEQ_CLS"}, "its task is SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base"),
        ({"alora_invocation_tokens": [4]}, "only after certain tokens"),
        ({"use_something_new": True}, "sets use_something_new"),
        ({"r": "many"}, "bad r"),
        ({"rank_pattern": {"(": 2}}, "bad pattern"),
        ({"r": 8}, "at rank 8"),
        ({"target_modules": ["q_proj"]}, "leaves that module out"),
        ({"base_model_name_or_path": "/gone/base"}, "no folder /gone/base.*\n?.*--base"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused(adapter_copy, settings, reason):
    edit_json(adapter_copy / "adapter_config.json", **settings)
    with pytest.raises(semiopen.SemiOpenError, match=reason):
        merged(adapter_copy)


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        (f"{FIRST}.lora_B.weight", None, "lacks lora_A or lora_B"),
        (f"{FIRST}.lora_B.weight", torch.full((32, 4), torch.nan), "NaNs"),
        (f"{FIRST}.lora_B.weight", torch.zeros(0), "does not fit"),
        (f"{FIRST}.lora_B.bias", torch.zeros(32), r"no tensor .*q_proj\.bias"),
        (f"{FIRST}.lora_E", torch.zeros(4, 1), "no tensor .*lora_E"),
        ("base_model.model.lm_head.weight", torch.zeros(MORE, 32), "259 tokens and the head"),
    ],
)
def test_every_tensor_must_have_its_place(adapter_copy, name, tensor, reason):
    tensors = load_file(adapter_copy / WEIGHTS) | {name: tensor}
    save_file({n: t for n, t in tensors.items() if t is not None}, adapter_copy / WEIGHTS)
    with pytest.raises(semiopen.SemiOpenError, match=reason):
        merged(adapter_copy)
