"""Sequences of different pasts and lengths in one step, on each kind of layer and both engines."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from semiopen.runtime.architecture.spans import run_to_stop, stop_above
from semiopen.runtime.architecture.stack import find_stack
from semiopen.runtime.enclave.engines.interface import Batching
from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.enclave.serving.session import Resources, Session
from support.engines import opened, pack_for
from support.ragged import advance, counting_passes
from support.released_shapes import RELEASED
from support.tiny import VOCABULARY, WINDOW, prompts, save_model

_ANY = Batching(pads_pasts=True, pads_tokens=True)
_RECURRENT = Batching(pads_pasts=True, pads_tokens=False)
_SAME_PAST = Batching(pads_pasts=False, pads_tokens=True)
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_NO_ROTATION = {"no_rope_layers": [1, 0, 1, 0]}
_LONGROPE = {
    "original_max_position_embeddings": 48,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}
_WINDOWED_HYBRID = {
    **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("head_dim", "swa_head_dim", "n_routed_experts"), 8),
    "unpadded_vocab_size": VOCABULARY,
    "swa_num_attention_heads": 4,
    "sliding_window_size": WINDOW,
    "layer_types": ["hybrid_sliding"] * 3 + ["hybrid"],
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "n_layers_per_attn_res_block": 2,
}
# The engine, the family, the layers sealed, changes to its settings, and what shares a pass.
_USUAL = [
    ("torch", "gemma2", 2, {}, _ANY),
    ("torch", "gpt2", 2, {}, _ANY),
    ("torch", "qwen3_5_text", 2, _HYBRID, _RECURRENT),
    ("onnx", "llama", 2, {}, _ANY),
]
_MORE = [
    *(("torch", name, 2, {}, _ANY) for name in ("llama", "mistral", "mixtral", "opt", "phi")),
    *(("torch", name, 2, {}, _ANY) for name in ("bloom", "gpt_oss", "deepseek_v3")),
    ("torch", "falcon", 2, {"alibi": True}, _ANY),
    ("torch", "gemma4_text/small", 2, {}, _ANY),
    ("torch", "llama4_text", 2, _NO_ROTATION, _SAME_PAST),
    # No probe is long enough to show that its queries grow with the length of the cache.
    ("torch", "llama4_text", 2, _NO_ROTATION | {"floor_scale": 40}, _SAME_PAST),
    ("torch", "llama4_text", 2, {}, _ANY),
    ("torch", "mpt", 2, {}, _SAME_PAST),
    *(("torch", name, 3, {}, _RECURRENT) for name in ("lfm2", "falcon_h1", "mamba2")),
    ("torch", "granitemoehybrid", 4, {}, _RECURRENT),
    ("torch", "nemotron_h", 6, {}, _RECURRENT),
    ("torch", "inkling2_text", 2, _WINDOWED_HYBRID, _RECURRENT),
    ("torch", "mamba", 2, {"state_size": 8}, _RECURRENT),
    ("torch", "deepseek_v4", 2, {}, None),
    ("torch", "doge", 2, {"intermediate_size": 48}, None),
    ("torch", "phi3", 2, _LONGROPE, None),
    *(("onnx", name, 2, {}, _ANY) for name in ("gpt2", "gemma2", "mixtral", "gpt_oss")),
    ("onnx", "llama4_text", 2, _NO_ROTATION, _SAME_PAST),
    ("onnx", "qwen3_5_text", 2, _HYBRID, _RECURRENT),
    ("onnx", "falcon_h1", 1, {}, _RECURRENT),
]
# Each step's new tokens, for five sequences that start at different times.
_STEPS = [
    *((3, 3, 17, 40, 0), (1, 1, 1, 1, 0), (1, 4, 4, 1, 2), (2, 2, 2, 2, 2)),
    *((10, 10, 12, 0, 0), (0, 0, 0, 1, 0), (1, 1, 1, 1, 1), (1, 1, 1, 1, 1)),
]


@pytest.mark.parametrize(
    ("kind", "name", "depth", "changes", "batching"),
    [
        pytest.param(*case, marks=mark, id=f"{case[0]}-{case[1]}")
        for cases, mark in ((_USUAL, pytest.mark.slow), (_MORE, pytest.mark.system))
        for case in cases
    ],
)
@torch.no_grad()
def test_each_sequence_gets_the_stock_values(kind, name, depth, changes, batching, tmp_path):
    settings = RELEASED.get(name, {}) | changes
    source = save_model(tmp_path / "source", name.partition("/")[0], **settings)
    unsealed = opened(pack_for(kind, source, tmp_path / "package", depth))
    engine = TorchEngine(unsealed, depth) if kind == "torch" else OnnxEngine(unsealed)
    assert engine.batching("float32") == batching
    stock = AutoModelForCausalLM.from_pretrained(source)
    stop_above(find_stack(stock), depth)
    texts = [prompts(1, 47, seed)[0] for seed in range(5)]
    expected = [run_to_stop(stock, ids[None], use_cache=False)[0].flatten(1) for ids in texts]

    resources, passes = Resources(engine), counting_passes(engine)
    session, pasts = Session(resources), {}
    for lengths in _STEPS:
        passes.clear()
        for number, span, output in advance(session, texts, pasts, lengths):
            largest = expected[number].abs().max().item()  # A wrong mask or state gives a tenth.
            np.testing.assert_allclose(output, expected[number][span], atol=1e-3 * largest)
        if batching == _ANY and lengths != _STEPS[0]:
            assert passes == [np.count_nonzero(lengths)]
    assert passes == ([5] if batching and batching.pads_pasts else [1] * 5)
    assert resources.meter.status_fields()["tokens_used"] == np.sum(_STEPS)
