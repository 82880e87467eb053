"""Each private name still does what we use it for, seen through the public interface."""

import json
import math
import queue

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
)

from semiopen.runtime.compat import transformers as compat
from support.released_shapes import RELEASED
from support.tiny import WINDOW, make_model, save_model


def test_special_floats_are_read_as_they_were_written():
    written = json.loads(LlamaConfig(limit=math.inf).to_json_string())
    assert written["limit"] != math.inf
    assert compat.decode_special_floats(written)["limit"] == math.inf


def test_layers_have_their_kinds_and_windows(tmp_path):
    kinds = compat.layer_kinds(AutoConfig.from_pretrained(save_model(tmp_path, "gemma2")))
    found = [(kind, options.get("sliding_window")) for kind, options in kinds]
    assert found == [("sliding_attention", WINDOW), ("full_attention", None)] * 2


def test_each_kind_has_the_slot_that_a_stock_cache_gives_it():
    config = make_model("nemotron_h", **RELEASED["nemotron_h"]).config
    cache = DynamicCache(config=config)
    classes = [compat.slot_class(kind) for kind, _ in compat.layer_kinds(config)]
    assert classes == list(map(type, cache.layers))
    assert list(map(compat.is_recurrent_slot, classes)) == cache.is_linear
    assert list(map(compat.is_unused_slot, classes)) == cache.is_dummy
    assert compat.is_stock_cache(cache)


def test_loading_initialises_each_module_but_those_that_are_marked(source):
    seen = []

    class Watched(LlamaForCausalLM):
        is_custom_code = LlamaForCausalLM.is_custom_code

        def __init__(self, config):
            super().__init__(config)
            self.model.marked, self.model.plain = torch.nn.Identity(), torch.nn.Identity()
            compat.never_initialize(self.model.marked)
            initialize = getattr(self.model, compat.INITIALIZING_METHOD)
            self.model._init_weights = seen.append
            vars(self.model)[compat.INITIALIZING_METHOD] = lambda *given: (
                seen.append("called"),
                initialize(*given),
            )

    body = Watched.from_pretrained(source).model
    assert ("called" in seen, body.marked in seen, body.plain in seen) == (True, False, True)


def test_initialising_a_loaded_module_leaves_its_values():
    model = make_model()
    before = model.lm_head.weight.clone()
    compat.initialize_loaded(model, model.lm_head)
    assert model.lm_head.weight.equal(before)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_attention_is_named_as_it_was_asked_for(source, attention):
    model = AutoModelForCausalLM.from_pretrained(source, attn_implementation=attention)
    assert compat.attention_implementation(model.config) == attention
    assert compat.supports_sdpa(type(model))


def test_wider_dtypes_are_those_that_loading_keeps(source):
    class Careful(LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ("lm_head",)

    model = Careful.from_pretrained(source, dtype=torch.bfloat16)
    assert compat.wider_dtypes(model, torch.bfloat16) == {"lm_head": model.lm_head.weight.dtype}
    assert model.lm_head.weight.dtype == torch.float32


def test_buffers_are_computed_and_parameters_left_alone(stock):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(stock.config)
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.data.fill_(7)
    compat.initialize_buffers(model)
    assert model.model.rotary_emb.inv_freq.equal(stock.model.rotary_emb.inv_freq)
    assert all((parameter == 7).all() for parameter in model.parameters())


def test_names_are_left_out_of_saving_and_of_loading(stock, tmp_path):
    class Skipping(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            compat.skip_when_loading(self, ["^skipped"])

    with compat.not_saving(stock, ["model.norm.weight"]):
        stock.save_pretrained(tmp_path)
    saved = load_file(file := tmp_path / "model.safetensors")
    assert stock.state_dict().keys() - saved.keys() == {"model.norm.weight"}
    save_file(saved | {"skipped": torch.ones(1), "other": torch.ones(1)}, file)
    _, info = Skipping.from_pretrained(tmp_path, output_loading_info=True)
    assert set(info["unexpected_keys"]) == {"other"}


def test_an_auto_class_announces_itself_and_an_adapter(source, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(source)
    assert not compat.saves_only_its_adapter(model)
    model.add_adapter(LoraConfig())
    assert compat.saves_only_its_adapter(model)
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()

    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", lambda *_, **options: options)
    options = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert compat.is_from_auto_class(options)
    assert str(compat.take_adapter(options)[0]) == str(tmp_path)


def test_the_methods_that_judge_by_module_exist():
    assert all(callable(getattr(LlamaForCausalLM, name)) for name in compat.JUDGED_BY_MODULE)


def test_a_checkpoints_names_map_onto_all_of_the_models(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "mixtral"))
    stored, keys = load_file(tmp_path / "model.safetensors").keys(), compat.KeyMap(model)
    assert stored != model.state_dict().keys()
    assert set(map(keys.target, stored)) == model.state_dict().keys()
    assert compat.in_loading_order(["a.10.w", "a.2.w"]) == ["a.2.w", "a.10.w"]


@pytest.mark.parametrize(("family", "identity"), [("llama", 1), ("gemma2", 0)])
def test_a_norm_is_reset_to_its_own_familys_identity(family, identity):
    model = make_model(family)
    compat.initialize_module(model, model.model.norm)
    assert (model.model.norm.weight == identity).all()


def test_the_server_takes_a_middleware_within_its_own(monkeypatch):
    from transformers.cli.serving import server

    monkeypatch.setattr(server, "build_server", server.build_server)
    compat.add_to_the_servers_app(ours := object())
    *its_own, last = server.build_server(*[None] * 6, enable_cors=True).user_middleware
    assert last is ours
    assert "CORSMiddleware" in [each.cls.__name__ for each in its_own]


def test_the_server_logs_a_models_error_and_sends_it_as_text():
    from transformers.cli.serving import model_manager, utils

    def fail(model, processor):
        raise OSError("Two: parts")

    results = queue.Queue()
    utils.GenerateRunner(None, None, lambda *sent: results.put(sent)).submit(1, fail, (), False)
    *_, [(_, error)] = results.get(timeout=60)
    assert isinstance(error, RuntimeError)
    assert compat.served_error(str(error)) == ("OSError", "Two: parts")
    assert (model_manager.logger.name, utils.logger.name) == compat.SERVER_LOGGERS
