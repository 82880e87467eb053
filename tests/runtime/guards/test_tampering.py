"""Whatever is done to a loaded model, it gives the stock model's answer or raises SealedError."""

import copy
import gc
import io
import weakref
from functools import partial

import peft
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModelForCausalLM, StaticCache

import semiopen
from semiopen import SealedError, SemiOpenModel
from support.tiny import VOCABULARY, generated, prompts, save_model
from support.training import trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def both(model, stock):
    return copy.deepcopy(model), copy.deepcopy(stock)


def setting(name, value):
    return lambda model: setattr(model.config, name, value)


def after(path, hook):
    return lambda model: model.get_submodule(path).register_forward_hook(hook)


def before(path, hook, **options):
    return lambda model: model.get_submodule(path).register_forward_pre_hook(hook, **options)


def steer(module, args, states):
    return states + torch.arange(32.0) / 8


def steer_in_place(module, args, states):
    states[:, 0] += torch.arange(32.0)


def steer_input(module, args):
    return (steer(module, args, args[0]), *args[1:])


def other_ids(module, args, options):
    return args, options | {"input_ids": options["input_ids"].flip(1)}


def other_rotation(module, args, options):
    return args, options | {"position_embeddings": options["position_embeddings"][::-1]}


class Steering(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **options):
        return steer(self, args, self.layer(*args, **options))


def wrap(index):
    return lambda m: m.model.layers.insert(index, Steering(m.model.layers.pop(index)))


def patch_forward(path, change):
    def patch(model):
        module = model.get_submodule(path)
        module.forward = partial(change, module.forward)

    return patch


def edit_embedding(model):
    model.model.embed_tokens.weight.data[prompts(2)[1, 3]] *= -1


def other_rotary(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] = 5.0
    model.model.rotary_emb = type(model.model.rotary_emb)(config)


WOULD_DIFFER = {
    "is_causal": setting("is_causal", False),
    "one layer left": setting("num_hidden_layers", 1),
    "a hook between sealed layers": after("model.layers.0", steer),
    "the same, in place": after("model.layers.0", steer_in_place),
    "a hook before layer 0": before("model.layers.0", steer_input),
    "a hook before layer 1": before("model.layers.1", steer_input),
    "a hook on a layer's rotation": before("model.layers.1", other_rotation, with_kwargs=True),
    "a hook on the embedding": after("model.embed_tokens", steer),
    "the embedding's, in place": after("model.embed_tokens", steer_in_place),
    "a hook on its ids": before("model.embed_tokens", lambda _, args: args[0].flip(1)),
    "a hook on the rotary": after("model.rotary_emb", lambda _, __, pair: pair[::-1]),
    "a wrapper between sealed layers": wrap(0),
    "a patched embedding": patch_forward("model.embed_tokens", lambda real, ids: real(ids) + 1),
    "a patched layer 0": patch_forward("model.layers.0", lambda real, s, **o: real(s + 1, **o)),
    "an edited embedding": edit_embedding,
    "other frequencies": lambda m: m.model.rotary_emb.inv_freq.mul_(3),
    "another rotary": other_rotary,
    "layer 0 dropped": lambda m: m.model.layers.pop(0),
    "layer 1 dropped": lambda m: m.model.layers.pop(1),
    "swapped": lambda m: m.model.layers.insert(0, m.model.layers.pop(1)),
    "interleaved": lambda m: m.model.layers.insert(1, m.model.layers.pop(3)),
    "an open layer first": lambda m: m.model.layers.insert(0, m.model.layers.pop(3)),
    "a part replaced": lambda m: setattr(m.model.layers[0], "mlp", torch.nn.Identity()),
    "a hook on a part": lambda m: m.model.layers[0].mlp.register_forward_hook(steer),
}
STAYS_THE_SAME = {
    "a note": setting("trained_by", ["me"]),
    "is_causal, as it was": setting("is_causal", True),
    "a longer context": setting("max_position_embeddings", 9999),
    "the top layer cut": setting("num_hidden_layers", 3),
    "pad_token_id": setting("pad_token_id", 2),
    "eager attention": lambda m: m.set_attn_implementation("eager"),
    "a hook on the last sealed layer": after("model.layers.1", steer),
    "the same, in place": after("model.layers.1", steer_in_place),
    "a wrapper around it": wrap(1),
    "a hook before the first open layer": before("model.layers.2", steer_input),
    "a hook that changes the ids": before("model", other_ids, with_kwargs=True),
    "a hook that returns what it got": after("model.layers.0", lambda _, __, states: states),
    "a hook that reads a shape": after(
        "model.layers.0", lambda _, __, s: print(s.shape, s, len(s))
    ),
    "a copy of the embedding's output": after("model.embed_tokens", lambda _, __, s: s.clone()),
    "input gradients": lambda m: m.enable_input_require_grads(),
    "a resize that pads back": lambda m: m.resize_token_embeddings(250, VOCABULARY, False),
    "the same embedding": lambda m: m.set_input_embeddings(m.get_input_embeddings()),
    "there and back": lambda m: m.half().float(),
    "no sealed layer left": lambda m: [m.model.layers.pop(0) for _ in range(2)],
}


def answer(model):
    with torch.no_grad():
        return model(input_ids=prompts(2), use_cache=False).logits


@pytest.mark.parametrize("change", WOULD_DIFFER)
def test_a_change_that_the_enclave_would_miss_raises(both, stock, change):
    ours, theirs = both
    WOULD_DIFFER[change](theirs)
    assert (answer(theirs) - answer(stock)).abs().max() > 0.01
    with pytest.raises(SealedError):  # noqa: PT012
        WOULD_DIFFER[change](ours)
        answer(ours)


@pytest.mark.parametrize("change", STAYS_THE_SAME)
def test_any_other_change_gives_the_stock_answer(both, change):
    for each in both:
        STAYS_THE_SAME[change](each)
    tolerance = 0.05 if change == "there and back" else 1e-4  # The enclave's were never rounded.
    torch.testing.assert_close(*map(answer, both), atol=tolerance, rtol=0)


def test_a_window_cannot_be_set_even_where_the_family_has_none(both):
    both[0].config.sliding_window = 3
    with pytest.raises(SealedError, match="sliding_window cannot be changed"):
        generated(both[0], prompts())
    del both[0].config.sliding_window
    assert generated(both[0], prompts()) == generated(both[1], prompts())


def test_settings_by_layer_may_change_above_the_seal(tmp_path):
    source = save_model(tmp_path / "source", "gemma2")
    package = semiopen.pack(source, tmp_path / "package", layers=2).output
    ours, theirs = (
        SemiOpenModel.from_pretrained(package),
        AutoModelForCausalLM.from_pretrained(source),
    )
    for each in (ours, theirs):
        each.config.layer_types[2], each.config.final_logit_softcapping = "full_attention", 2.0
    torch.testing.assert_close(answer(ours), answer(theirs), atol=1e-4, rtol=0)
    ours.config.layer_types[0] = "full_attention"
    with pytest.raises(SealedError, match="layer_types"):
        answer(ours)


def test_learned_positions_cannot_be_edited_either(tmp_path):
    package = semiopen.pack(save_model(tmp_path / "source", "gpt2"), tmp_path / "out", layers=1)
    model = SemiOpenModel.from_pretrained(package.output)
    model.transformer.wpe.weight.data[3] += 1
    for length in (1, 5):
        with pytest.raises(SealedError, match=r"wpe\.weight was changed"):
            model(prompts(1, length))


def test_an_adapter_on_a_tied_head_excuses_no_later_edit(tmp_path):
    package = semiopen.pack(save_model(tmp_path / "source", "qwen2"), tmp_path / "out", layers=1)
    model = SemiOpenModel.from_pretrained(package.output)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])).unload()
    edit_embedding(model)
    with pytest.raises(SealedError, match=r"embed_tokens\.weight was changed"):
        answer(model)


@pytest.mark.parametrize(
    "change", ["a wrapper between sealed layers", "interleaved", "one layer left"]
)
def test_compiled_decoding_is_checked_too(both, change):
    ours, cache = both[0], StaticCache(both[0].config, 16)
    WOULD_DIFFER[change](ours)
    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(SealedError):
        torch.compile(ours, backend="eager")(prompts(), cache=cache)


def test_a_hook_may_call_another_stitched_model(both, model):
    both[0].model.layers[2].register_forward_hook(lambda *_: model(prompts()) and None)
    assert generated(both[0], prompts()) == generated(both[1], prompts())
    assert both[0](prompts(), output_hidden_states=True).hidden_states[1] is None


def test_a_hook_sees_the_true_states_or_none(both):
    seen = {}
    for side, each in enumerate(both):
        for index in (0, 1):
            each.model.layers[index].register_forward_hook(
                lambda _, args, out, key=(side, index): seen.update({key: (args[0], out.detach())})
            )
        answer(each)
    torch.testing.assert_close(seen[0, 0][0], seen[1, 0][0])
    torch.testing.assert_close(seen[0, 1][1], seen[1, 1][1])
    for inner in (seen[0, 0][1], seen[0, 1][0]):
        for use in (torch.Tensor.mean, torch.Tensor.numpy, torch.Tensor.tolist):
            with pytest.raises(SealedError, match="stay inside"):
                use(inner)
    with pytest.raises(SealedError, match="No gradient"):
        both[0].model.layers[0].register_full_backward_hook(print)


def test_a_copy_has_hooks_of_its_own_and_is_freed_at_once(model, stock):
    twin = copy.deepcopy(model)
    handle = twin.model.embed_tokens.register_forward_hook(steer)
    torch.testing.assert_close(answer(model), answer(stock))
    handle.remove()
    twin.model.register_forward_pre_hook(lambda *_: None)
    torch.testing.assert_close(answer(twin), answer(stock))
    owner = weakref.ref(twin.model)
    gc.disable()
    try:
        del twin
        assert owner() is None
    finally:
        gc.enable()


def test_inner_states_stay_hidden_when_the_top_is_cut(both):
    both[0].config.num_hidden_layers = 3
    *_, states = both[0](prompts(), output_hidden_states=True, return_dict=False)
    assert [state is None for state in states] == [False, True, False, False]
    file = io.BytesIO()
    torch.save(states, file)
    assert b"semiopen" not in file.getvalue()


def test_trainer_is_told_why_it_cannot_gather_hidden_states(both, tmp_path):
    for each in both:
        each.config.output_hidden_states = True
    ours, theirs = (trainer(each, tmp_path) for each in both)
    ours.compute_metrics = lambda _: {}
    with pytest.raises(SealedError, match="ignore_keys"):
        ours.evaluate()
    loss = ours.evaluate(ignore_keys=["hidden_states", "cache"])["eval_loss"]
    assert loss == pytest.approx(theirs.evaluate()["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, ids: torch.jit.trace(module, ids),
        lambda module, ids: torch.export.export(module, (ids,)),
        lambda module, ids: make_fx(module)(ids),
    ],
    ids=["jit", "export", "make_fx"],
)
def test_tracing_raises_rather_than_keep_one_answer_for_ever(model, trace):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(model)

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    with pytest.raises(SealedError, match="traced or exported"):
        trace(Logits(), prompts())


def test_compiled_decoding_keeps_the_open_layers_in_one_graph(tmp_path):
    source = save_model(tmp_path / "source", num_hidden_layers=12)
    ours = SemiOpenModel.from_pretrained(semiopen.pack(source, tmp_path / "out", layers=2).output)
    theirs, graphs, ids = AutoModelForCausalLM.from_pretrained(source), [], prompts(2, 16)
    torch.compiler.reset()
    step = torch.compile(ours, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    cache = StaticCache(ours.config, 16)
    with torch.no_grad():
        ours(ids[:, :10], cache=cache)
        found = [
            step(ids[:, [n]], cache=cache, position_ids=torch.tensor([[n]])).logits
            for n in range(10, 16)
        ]
        torch.testing.assert_close(
            torch.hstack(found), theirs(ids).logits[:, 10:], atol=1e-4, rtol=0
        )
    attentions = [graph.code.count("._nn.scaled_dot_product_attention(") for graph in graphs]
    assert [count for count in attentions if count] == [10]
    assert len(graphs) <= 3
