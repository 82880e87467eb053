"""What may cross into the seal, and clear errors for all that may not."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import semiopen
from support.tiny import VOCABULARY, generated, left_padded, prompts, save_model


def causal_mask(padding):
    length = padding.shape[1]
    return torch.ones(length, length).tril().bool()[None, None] & padding.bool()[:, None, None]


@pytest.mark.parametrize("additive", [False, True])
def test_a_plain_4d_mask_is_reduced_to_padding_bits(model, stock, additive):
    inputs = left_padded()
    real = inputs["attention_mask"].bool()
    mask = causal_mask(real)
    if additive:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    actual = model(inputs["input_ids"], attention_mask=mask).logits
    torch.testing.assert_close(actual[real], stock(**inputs).logits[real])


def test_masks_that_are_not_causal_with_padding_are_refused(model):
    plain = causal_mask(torch.ones(1, 10))
    with_hole = plain.clone()
    with_hole[0, 0, 7, 2] = False
    for mask in (torch.ones_like(plain), with_hole):
        with pytest.raises(semiopen.SealedError, match="only causal attention"):
            model(prompts(), attention_mask=mask)
    with pytest.raises(semiopen.SealedError, match="weights attention"):
        model(prompts(), attention_mask=torch.where(plain, 0.5, -torch.inf))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"inputs_embeds": torch.zeros(1, 3, 32)}, "inputs_embeds"),
        ({"input_ids": prompts(), "output_attentions": True}, "output_attentions"),
        ({"input_ids": prompts(), "is_causal": False}, "is_causal"),
    ],
)
def test_inputs_that_the_seal_would_ignore_are_refused(model, options, named):
    with pytest.raises(semiopen.SealedError, match=named):
        model(**options)


def test_a_position_too_large_for_the_wire_does_not_wrap_around(model):
    with pytest.raises(semiopen.EnclaveError, match="position is outside"):
        model(prompts(1, 2), position_ids=torch.tensor([[0, 2**32 + 1]]))


def test_a_sealed_layer_cannot_be_fed_chosen_vectors(model):
    model(prompts())
    with pytest.raises(semiopen.SealedError, match="on its own"):
        model.model.layers[0](torch.zeros(1, 10, 32))


def test_inner_states_are_hidden_in_tuples_and_selections_too(model):
    *_, states = model(prompts(), output_hidden_states=True, return_dict=False)
    assert [state is None for state in states] == [False, True, False, False, False]
    states = model(prompts(), output_hidden_states=[1, 2]).hidden_states
    assert [state is None for state in states] == [True, True, False, True, True]


def test_streaming_gives_the_stock_text(model, stock, package, capsys):
    def streamed(each):
        generated(each, prompts(), streamer=TextStreamer(AutoTokenizer.from_pretrained(package)))
        return capsys.readouterr().out

    expected = streamed(stock)
    assert len(expected) > 10
    assert streamed(model) == expected


def test_the_enclave_follows_a_change_of_dtype(model, stock):
    halved = copy.deepcopy(model).half()
    expected = copy.deepcopy(stock).half()(prompts()).logits
    torch.testing.assert_close(halved(prompts()).logits, expected, atol=0.05, rtol=0)
    with pytest.raises(semiopen.SealedError, match="float64"):
        halved.double()(prompts())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_gradients_match_stock(model, stock, reentrant):
    ours, theirs = copy.deepcopy(model).train(), copy.deepcopy(stock).train()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (ours, theirs):
        each(prompts(), labels=prompts()).loss.backward()
    for name, parameter in ours.named_parameters():
        if "embed" not in name:
            torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad)


def test_resizing_is_refused_unless_the_size_stays(model):
    with pytest.raises(semiopen.SealedError, match="resized"):
        model.resize_token_embeddings(VOCABULARY + 1)
    assert model.resize_token_embeddings(VOCABULARY) is model.get_input_embeddings()


def test_fractional_positions_are_refused(model):
    with pytest.raises(semiopen.SealedError, match="must be integers"):
        model(prompts(), position_ids=torch.arange(10)[None] / 2)


def test_a_state_dict_loads_unless_it_changes_the_embedding(model):
    twin, state = copy.deepcopy(model), dict(model.state_dict())
    state["lm_head.weight"] = state["lm_head.weight"] * 2
    twin.load_state_dict(state)
    torch.testing.assert_close(twin(prompts()).logits, 2 * model(prompts()).logits)
    state["model.embed_tokens.weight"] = state["model.embed_tokens.weight"] + 1
    with pytest.raises(semiopen.SealedError, match="embed_tokens"):
        twin.load_state_dict(state)


def test_dynamic_rotary_scaling_does_not_depend_on_earlier_calls(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    source = save_model(tmp_path / "source", max_position_embeddings=16, rope_parameters=rope)
    package = semiopen.pack(source, tmp_path / "package", layers=2).output
    stitched = semiopen.SemiOpenModel.from_pretrained(package)
    for length in (100, 24, 8):
        fresh, ids = AutoModelForCausalLM.from_pretrained(source), prompts(1, length)
        torch.testing.assert_close(stitched(ids).logits, fresh(ids).logits, atol=1e-4, rtol=0)
