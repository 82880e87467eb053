"""Multimodal checkpoints, packed as the text models inside them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMultimodalLM, AutoProcessor, AutoTokenizer

import semiopen
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.sources.checkpoint import find_model
from semiopen.vendor_sdk.sources.wrappers import Wrapper
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel
from support.adapters import edit_json
from support.processes import cli, cli_json
from support.tiny import generated, left_padded, prompts
from support.wrappers import WRAPPERS, make_wrapper, save_wrapper

pytestmark = pytest.mark.slow

CARD = "---\npipeline_tag: image-text-to-text\n---\n# Seer\n\nIt sees.\n\n## Uses\n\nMany.\n"
TEMPLATE = "{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}"


def assert_reads_as_the_stock_wrapper(source):
    inputs = left_padded()
    with find_model(source, Hub()) as found, found.open() as checkpoint:
        model = StreamedModel(checkpoint)
        model.skeleton.load(checkpoint.tensors, checkpoint.read)
    expected = AutoModelForMultimodalLM.from_pretrained(source)(**inputs).logits
    torch.testing.assert_close(model.skeleton.model(**inputs).logits, expected)
    return checkpoint


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As on the hub: the end tokens are the wrapper's, and the template is the processor's."""
    folder = save_wrapper(tmp_path_factory.mktemp("wrapper") / "seer", "gemma3")
    edit_json(folder / "config.json", eos_token_id=[2, 106])
    edit_json(folder / "tokenizer_config.json", processor_class="Gemma3Processor")
    (folder / "generation_config.json").unlink()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "README.md").write_text(CARD)
    return folder


@pytest.fixture(scope="module")
def packed(gemma, vendor_home):
    return cli_json("pack", gemma, "--layers", 2, "-o", gemma.with_name("package"))


@pytest.fixture(scope="module")
def text_model(packed):
    return semiopen.SemiOpenModel.from_pretrained(packed["output"])


@pytest.mark.parametrize(
    ("family", "original_names"), [*((family, True) for family in WRAPPERS), ("gemma3", False)]
)
def test_a_wrapper_is_read_as_its_text_model(family, original_names, tmp_path):
    source = save_wrapper(tmp_path, family, original_names)
    checkpoint = assert_reads_as_the_stock_wrapper(source)
    stored = load_file(source / "model.safetensors")
    assert len(checkpoint.tensors) + len(checkpoint.tower_tensors) == len(stored)
    assert not any("vis" in name for name in checkpoint.tensors)


@pytest.mark.system
@pytest.mark.parametrize("family", sorted(WRAPPERS.keys() - {"gemma3", "llava"}))
def test_each_wrappers_package_gives_the_stock_tokens(family, tmp_path):
    source = save_wrapper(tmp_path / "source", family)
    package = semiopen.pack(source, tmp_path / "out", layers=2).output
    stock = AutoModelForMultimodalLM.from_pretrained(source)
    model = semiopen.SemiOpenModel.from_pretrained(package)
    text = {"suppress_tokens": [stock.config.image_token_id]}
    assert generated(model, left_padded(), **text) == generated(stock, left_padded(), **text)


def test_the_package_gives_the_wrappers_logits_and_tokens(gemma, text_model):
    stock, inputs = AutoModelForMultimodalLM.from_pretrained(gemma), left_padded()
    kept = inputs["attention_mask"].bool()
    torch.testing.assert_close(text_model(**inputs).logits[kept], stock(**inputs).logits[kept])
    assert generated(text_model, inputs) == generated(stock, inputs)
    assert text_model.generation_config.eos_token_id == [2, 106]


def test_the_vendor_and_the_customer_are_told_what_is_left_out(gemma, packed):
    assert packed["towers"] == ["model.vision_tower", "model.multi_modal_projector"]
    stored = load_file(gemma / "model.safetensors")
    assert set(packed["dropped_tensors"]) == {n for n in stored if "language_model" not in n}
    assert "leaves out model.vision_tower" in cli("pack", gemma, "--dry-run").stdout
    card = gemma.with_name("package").joinpath("README.md").read_text()
    assert card.startswith("---\npipeline_tag: text-generation\n---\n\n# Seer\n\nIt sees.\n\n**")
    assert "text only" in card.partition("## Using this model")[0]


@pytest.mark.parametrize("loader", [AutoTokenizer, AutoProcessor])
def test_the_tokenizer_has_the_processors_template(gemma, packed, loader):
    tokenizer = loader.from_pretrained(packed["output"], trust_remote_code=False)
    chat = [{"role": "user", "content": "Hi"}, {"role": "user", "content": [{"text": "there"}]}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<Hi><there>"
    assert tokenizer("Hi, you") == AutoTokenizer.from_pretrained(gemma)("Hi, you")


@pytest.mark.parametrize("name", ["pixel_values", "pixel_values_videos", "input_features"])
def test_images_and_sound_are_refused(text_model, name):
    for call in (text_model, text_model.base_model, text_model.generate):
        with pytest.raises(semiopen.SealedError, match=f"{name} .* vectors"):
            call(input_ids=prompts(), **{name: torch.zeros(1, 3, 8, 8)})


def test_what_a_processor_adds_to_plain_text_is_not_refused(text_model):
    ids = prompts()
    given = text_model(ids, pixel_values=None, mm_token_type_ids=torch.zeros_like(ids))
    assert torch.equal(given.logits, text_model(ids).logits)


def test_a_head_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    source = save_wrapper(tmp_path, "mistral3", tie_word_embeddings=False)
    edit_json(source / "config.json", tie_word_embeddings=True, dtype=None)
    config = assert_reads_as_the_stock_wrapper(source).config
    assert (config.tie_word_embeddings, config.dtype) == (False, torch.float32)


def test_a_tensor_that_the_wrapper_would_not_load_fills_no_place(tmp_path):
    path = save_wrapper(tmp_path, "llama4") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.norm.weight"] = tensors.pop("language_model.model.norm.weight")
    save_file(tensors, path)
    with pytest.raises(semiopen.SourceError, match=r"lacks 1 .* model\.norm\.weight"):
        assert_reads_as_the_stock_wrapper(tmp_path)


@pytest.mark.parametrize(
    ("family", "text", "reason"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "other logits"),
        ("paligemma", {}, "gives its layers other"),
        ("qwen3_vl", {}, "no causal language model for its qwen3_vl_text"),
    ],
)
def test_a_wrapper_that_is_not_its_text_model_is_refused_by_config(family, text, reason, tmp_path):
    config = AutoConfig.for_model(family)
    config.text_config.update(text)
    config.save_pretrained(tmp_path)
    with pytest.raises(semiopen.UnsupportedModelError, match=reason):
        semiopen.plan_pack(tmp_path)


def test_a_wrapper_that_takes_its_device_from_a_tower_is_not_refused():
    fields = json.loads(AutoConfig.for_model("idefics3").to_json_string())
    assert Wrapper(fields).towers == ["model.vision_model", "model.connector"]


def test_a_quantisers_lists_name_the_same_modules_in_the_text_model():
    skipped = [
        "model.vision_tower",
        "language_model.lm_head",
        "language_model.model.layers.0.mlp.up_proj",
        r"model\.language_model\.layers\.[12]\.mlp.*",
        ".*language_model.*3.*o_proj",
        ".*gate$",
    ]
    fields = json.loads(make_wrapper("gemma3").config.to_json_string())
    settings = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    wrapper = Wrapper(fields | {"quantization_config": settings})
    assert wrapper.text_fields["quantization_config"]["modules_to_not_convert"] == [
        "lm_head",
        "model.layers.0.mlp.up_proj",
        r"model.layers.[12]\.mlp.*",
        "model.layers.3.self_attn.o_proj",
        ".*gate$",
    ]


@pytest.mark.system
@pytest.mark.parametrize("family", ["mistral3", "qwen3_5_moe"])
def test_an_fp8_wrapper_gives_the_stock_loaders_logits(family, tmp_path):
    source = save_wrapper(tmp_path / "source", family)
    tensors = load_file(source / "model.safetensors")
    for name, weight in list(tensors.items()):
        if "language_model" in name and name.endswith("_proj.weight"):
            scales = torch.rand(weight.shape[0] // 8, weight.shape[1] // 8) + 0.5
            tensors |= {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    assert len(tensors) > len(load_file(source / "model.safetensors"))
    save_file(tensors, source / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    edit_json(source / "config.json", quantization_config=settings)
    package, ids = semiopen.pack(source, tmp_path / "out", layers=2).output, prompts()
    expected = AutoModelForMultimodalLM.from_pretrained(source)(ids).logits
    model = semiopen.SemiOpenModel.from_pretrained(package)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_kernel_that_a_part_names_is_never_fetched():
    fields = json.loads(make_wrapper("gemma3").config.to_json_string())
    for part in ("text_config", "vision_config"):
        fields[part]["_attn_implementation"] = "someone/kernel"
    assert "someone" not in json.dumps(Wrapper(fields).text_fields)
