import torch
from torch.overrides import TorchFunctionMode
from transformers import Cache

from semiopen.runtime.compat.transformers import KeyMap
from semiopen.vendor_sdk.compat import transformers as compat
from support.released_shapes import RELEASED
from support.tiny import left_padded, make_model, prompts


def test_masked_attention_is_given_each_head_of_keys_once(monkeypatch):
    model, attend, heads = make_model(), torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, key, *rest, **options):
        heads.append(key.shape[1])
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    with compat.unrepeated_heads():
        actual = model(**left_padded()).logits
    expected = model(**left_padded()).logits
    assert heads == [2] * 4 + [4] * 4
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_grouped_experts_make_two_products_with_their_stacks():
    model, stacks = make_model("mixtral", num_hidden_layers=1), []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if compat.is_grouped_product(function):
                stacks.append(args[1].shape)
            return function(*args, **kwargs or {})

    compat.run_experts_by(model, "eager")
    expected = model(prompts()).logits
    compat.run_experts_by(model, "grouped_mm")
    with Noting():
        torch.testing.assert_close(model(prompts()).logits, expected, atol=1e-4, rtol=0)
    assert stacks == [(4, 32, 96), (4, 48, 32)]


def test_an_experts_parts_are_named_in_the_order_in_which_they_are_joined():
    keys = KeyMap(make_model("mixtral", num_hidden_layers=1))
    gate, up, down = (
        keys.rule(f"model.layers.0.block_sparse_moe.experts.0.{part}.weight")[1]
        for part in ("w1", "w3", "w2")
    )
    assert compat.stacked_patterns(keys.new_converter(up)) == [gate, up]
    assert compat.stacked_patterns(keys.new_converter(down)) == [down]


def test_recurrent_states_carry_a_sequence_into_a_new_cache():
    settings = {"num_hidden_layers": 1, **RELEASED["mamba2"]}
    model, ids = make_model("mamba2", **settings).requires_grad_(False), prompts(2)
    first, second = (Cache([compat.unwindowed_cache_layer(False, 1)]) for _ in range(2))
    model(ids[:, :-1], cache=first, use_cache=True)
    states = compat.recurrent_states(first.layers[0])
    assert states.keys() == {("conv", 0), ("recurrent", 0)}
    compat.set_recurrent_states(second.layers[0], states)
    actual = model(ids[:, -1:], cache=second, use_cache=True).logits
    torch.testing.assert_close(actual, model(ids).logits[:, -1:], atol=1e-4, rtol=0)
