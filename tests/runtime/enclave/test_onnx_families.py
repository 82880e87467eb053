"""Graphs of mixtures, hybrids and other layers than Llama's, against the stock model."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import semiopen
from semiopen.formats.package.onnx_layout import GRAPH_ENTRY, LAYOUT_ENTRY
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.enclave.engines import onnx_engine
from semiopen.runtime.enclave.engines.interface import Call
from semiopen.vendor_sdk.sealing.graph.late_widening import late_onnx_engine
from semiopen.vendor_sdk.sealing.graph.layers import graph_layers
from support.engines import load_on, opened, pack_for
from support.released_shapes import RELEASED
from support.tiny import generated, left_padded, prompts, save_model
from support.versions import is_transformers_before

_SLIDING, _FULL = "sliding_attention", "full_attention"
# The layers sealed, the layout's version, and changes that bring each kind of layer into the seal.
_CASES = {
    "mixtral": (1, 1, {"num_local_experts": 12}),  # Stored one by one, and 2 sorts after 10.
    "lfm2": (2, 2, {"layer_types": ["conv", _FULL] * 3}),
    "qwen3": (1, 1, {}),
    "gemma3_text": (2, 1, {"layer_types": [_SLIDING, _FULL] * 2}),
    "gemma4_text/moe": (2, 1, {"layer_types": [_SLIDING, _FULL] * 3}),
    "gpt_oss": (2, 1, {}),
    "deepseek_v3": (1, 1, {"first_k_dense_replace": 0}),
    "llama4_text": (2, 2, {"no_rope_layers": [1, 0, 1, 0]}),
    "qwen3_5_moe_text": (2, 2, {"layer_types": ["linear_attention", _FULL] * 2}),
    "granitemoehybrid": (1, 2, {}),
    "falcon_h1": (1, 2, {}),
    "olmo_hybrid": (1, 2, {"intermediate_size": 48}),  # The loader joins its convolution's parts.
}


def only(*names):
    """Two cases, a mixture and a hybrid, are in the usual suite."""
    marks = {True: pytest.mark.slow, False: pytest.mark.system}
    cases = [pytest.param(name, marks=marks[name in ("mixtral", "lfm2")]) for name in names]
    return pytest.mark.parametrize("name", cases)


@dataclass
class Case:
    source: Path
    package: Path
    stock: torch.nn.Module
    depth: int


@pytest.fixture(scope="module")
def cases(tmp_path_factory, vendor_home):
    made = {}

    def case(name):
        if name not in made:
            folder, (depth, _, changes) = tmp_path_factory.mktemp("onnx"), _CASES[name]
            settings = RELEASED.get(name, {}) | changes
            family = name.partition("/")[0]
            source = save_model(folder / f"onnx-{family}", family, torch.bfloat16, **settings)
            stock = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
            made[name] = Case(source, pack_for("onnx", source, folder / "out", depth), stock, depth)
        return made[name]

    return case


@pytest.fixture
def case(name, cases, vendor_home):
    return cases(name)


def floats(result):
    return torch.tensor(np.frombuffer(result[0], "f4"))


@only(*_CASES)
def test_it_gives_the_stock_tokens(name, case):
    assert (
        json.loads(bytes(opened(case.package)[LAYOUT_ENTRY].data))["format_version"]
        == (_CASES[name][1])
    )
    model = load_on("onnx", case.package, dtype="float32")
    for options in ({}, {"do_sample": True}, {"num_beams": 3}, {"use_cache": False}):
        expected = generated(case.stock, left_padded(), **options)
        assert generated(model, left_padded(), **options) == expected, options


@only("mixtral", "lfm2", "llama4_text", "qwen3_5_moe_text", "falcon_h1")
def test_clients_of_different_lengths_each_get_their_own_answer(case, monkeypatch):
    monkeypatch.setattr(onnx_engine, "_TOKENS_AT_ONCE", 4)
    engine = onnx_engine.OnnxEngine(opened(case.package))
    texts = [prompts(1 + n % 2, length, seed=n) for n, length in enumerate((5, 12, 12, 19))]
    pasts = [
        engine.run(Tokens(ids[:, :-2].numpy(), None, None), "float32", None, True)[1]
        for ids in texts
    ]
    for index in (-2, -1):
        steps = [Tokens(ids[:, [index]].numpy(), None, None) for ids in texts]
        calls = list(map(Call, steps, ["float32"] * 4, pasts))
        # Llama 4 counts its past, so only calls with as long a one may share a pass.
        pads = engine.batching("float32").pads_pasts
        assert pads == (case.stock.config.model_type != "llama4_text")
        groups = [calls] if pads else [calls[:1], calls[1:3], calls[3:]]
        results = [result for group in groups for result in engine.run_together(group)]
        pasts = [state for _, state in results]
        for ids, result in zip(texts, results, strict=True):
            hidden = case.stock(ids, output_hidden_states=True).hidden_states[case.depth]
            torch.testing.assert_close(
                floats(result), hidden[:, index].flatten(), atol=1e-3, rtol=1e-3
            )
    assert [past.shape for past in pasts] == [ids.shape for ids in texts]


@only("mixtral", "gpt_oss", "llama4_text")
def test_a_token_is_multiplied_only_by_the_experts_that_it_chose(case):
    unsealed = opened(case.package)
    model = onnx.load_from_string(bytes(unsealed[GRAPH_ENTRY].data))
    assert max(len(tensor.raw_data) for tensor in model.graph.initializer) <= 64
    routed = [n.input[0] for n in model.graph.node if n.op_type == "Gemm" and ".rows" in n.input[0]]
    routed = list(dict.fromkeys(routed))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, routed))
    entry = unsealed[GRAPH_ENTRY]
    unsealed[GRAPH_ENTRY] = type(entry)(entry.spec, memoryview(model.SerializeToString()))
    tokens = Tokens(prompts(1, 7).numpy(), None, None)
    _, state = onnx_engine.OnnxEngine(unsealed).run(tokens, "float32", None, True)
    # The engine takes the outputs that were added for states. Each layer has two products.
    chosen = case.stock.config.num_experts_per_tok
    assert sum(map(len, state.states)) == 7 * chosen * 2 * case.depth


@only("mixtral", "gpt_oss")
def test_the_check_holds_no_expert_in_fp32(case, tmp_path, monkeypatch):
    session, tokens = onnx_engine.ort.InferenceSession, Tokens(prompts(2).numpy(), None, None)

    def saving(graph, options, **rest):
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        return session(graph, options, **rest)

    def answer_and_wide_values(make_engine):
        answer = floats(make_engine(opened(case.package)).run(tokens, "float32", None, False))
        held = onnx.load(tmp_path / "loaded.onnx", load_external_data=False).graph.initializer
        return answer, sum(np.prod(each.dims) for each in held if each.data_type == each.FLOAT)

    monkeypatch.setattr(onnx_engine.ort, "InferenceSession", saving)
    expected, in_enclave = answer_and_wide_values(onnx_engine.OnnxEngine)
    actual, in_check = answer_and_wide_values(late_onnx_engine)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert in_check < in_enclave / 10


@only("lfm2", "qwen3_5_moe_text", "granitemoehybrid", "falcon_h1")
def test_projections_take_all_tokens_at_once(case):
    graph = onnx.load_from_string(bytes(opened(case.package)[GRAPH_ENTRY].data)).graph
    (scan,) = (node for node in graph.node if node.op_type == "Scan")
    inside = {node.op_type for node in onnx.helper.get_node_attr_value(scan, "body").node}
    assert "Conv" in inside
    assert "Gemm" not in inside


@only("lfm2")
def test_a_recurrent_state_is_never_cut_back_or_changed(case):
    engine, tokens = (
        onnx_engine.OnnxEngine(opened(case.package)),
        Tokens(prompts(2).numpy(), None, None),
    )
    state = engine.run(tokens, "float32", None, True)[1]
    assert not state.is_croppable
    with pytest.raises(ValueError, match="cut back"):
        state.select([0, 1], 9)
    first, again = (floats(engine.run(tokens, "float32", state, True)) for _ in range(2))
    assert first.equal(again)


@only("lfm2")
def test_a_graph_that_forgets_its_state_is_refused(case, tmp_path, monkeypatch):
    select = onnx_engine._Memory.select

    def forgetting(memory, rows, length):
        part = select(memory, rows, length)
        return onnx_engine._Memory(part.shape, part.cached, [0 * state for state in part.states])

    monkeypatch.setattr(onnx_engine._Memory, "select", forgetting)
    with pytest.raises(semiopen.UnsupportedModelError, match="reordered cache"):
        pack_for("onnx", case.source, tmp_path / "out", case.depth)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "weights are quantised"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary scaling"),
        ("deepseek_v32", {}, "layer 0 is of kind indexed_attention"),
        ("qwen4_text", {}, "several residual streams"),
    ],
)
def test_the_config_alone_rules_some_graphs_out(family, settings, reason):
    if family == "qwen4_text" and is_transformers_before("5.26"):
        pytest.skip("this transformers has no Qwen4")
    with pytest.raises(semiopen.UnsupportedModelError, match=f"{reason}.* without --onnx"):
        graph_layers(AutoConfig.for_model(family, **settings), 1)
