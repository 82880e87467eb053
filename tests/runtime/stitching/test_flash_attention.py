"""transformers' own flash attention path, with plain torch in place of its GPU kernels."""

import copy
import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_flash_attention_utils as flash

import semiopen
from support.tiny import generated, left_padded, prompts, save_model


def attend(queries, keys, values, **_):
    """Each is [batch, length, heads, width]. The queries are the last of the keys."""
    count, total = queries.shape[1], keys.shape[1]
    visible = torch.ones(count, total, dtype=torch.bool).tril(total - count)
    by_head = (each.transpose(1, 2) for each in (queries, keys, values))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*by_head, visible, enable_gqa=True).transpose(1, 2)


def attend_apart(queries, keys, values, cu_seqlens_q, cu_seqlens_k, **_):
    spans = (itertools.pairwise(bounds.tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
    return torch.cat(
        [
            attend(queries[None, a:b], keys[None, c:d], values[None, c:d])[0]
            for (a, b), (c, d) in zip(*spans, strict=True)
        ]
    )


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    functions = (attend, attend_apart, None, flash._pad_input, flash._unpad_input)
    loaded = functions, (lambda **_: {}, None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: loaded)
    monkeypatch.setattr(
        "transformers.integrations.flash_attention.get_target_dtype", lambda *_: None
    )


def with_flash(*models):
    copies = [copy.deepcopy(model) for model in models]
    for each in copies:
        each.config._attn_implementation = "flash_attention_2"
    return copies


def bounds(*offsets):
    cumulative = torch.tensor(offsets, dtype=torch.int32)
    longest = int(cumulative.diff().max())
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), cumulative) | dict.fromkeys(
        ("max_length_q", "max_length_k"), longest
    )


RESTARTING = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 0]])
CALLS = {
    "positions": (1, {"position_ids": RESTARTING}),
    "a mask of ones": (1, {"position_ids": RESTARTING, "attention_mask": torch.ones(1, 10)}),
    "a mask with padding": (1, {"position_ids": RESTARTING, "attention_mask": RESTARTING < 4}),
    "only bounds": (1, bounds(0, 4, 10)),
    "bounds that differ from the positions": (1, {"position_ids": RESTARTING} | bounds(0, 2, 10)),
    "bounds across rows": (2, bounds(0, 4, 13, 20)),
    "two rows, which flash attention leaves whole": (2, {"position_ids": RESTARTING.repeat(2, 1)}),
    "a jump": (1, {"position_ids": torch.tensor([[0, 1, 2, 3, 9, 10, 11, 12, 13, 14]])}),
}


@pytest.mark.parametrize("engine", ["torch", "onnx"])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("vendor_home")
def test_documents_are_kept_apart_just_where_stock_does(request, stock, engine, use_cache, call):
    batch, options = CALLS[call]
    models = with_flash(request.getfixturevalue(f"{engine}_model"), stock)
    real = options.get("attention_mask", torch.ones(batch, 10)).bool()
    found = [each(prompts(batch), use_cache=use_cache, **options).logits[real] for each in models]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_rotary_scaling_still_goes_by_the_longest_document(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    source = save_model(tmp_path / "source", max_position_embeddings=4, rope_parameters=rope)
    ours = semiopen.SemiOpenModel.from_pretrained(
        semiopen.pack(source, tmp_path / "a", layers=2).output
    )
    models = with_flash(ours, AutoModelForCausalLM.from_pretrained(source))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6]])
    found = [each(prompts(), position_ids=positions).logits for each in models]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_generation_is_as_before_and_a_packed_cache_is_not_continued(model, stock):
    ours, theirs = with_flash(model, stock)
    assert generated(ours, left_padded()) == generated(theirs, left_padded())
    packed = ours(prompts(), position_ids=RESTARTING).cache
    with pytest.raises(semiopen.SealedError, match="packed sequences"):
        ours(prompts(1, 1), cache=packed)
    with pytest.raises(semiopen.SealedError, match="Packed sequences"):
        ours(prompts(), position_ids=RESTARTING, cache=ours(prompts()).cache)
