"""What is particular to the ONNX engine. The family, cache and boundary tests run on both."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.formats.package.onnx_layout import GRAPH_ENTRY
from semiopen.formats.wire.frames import Past, Tokens
from semiopen.runtime.client.steps import make_step
from semiopen.runtime.enclave.engines import onnx_engine
from semiopen.runtime.enclave.engines.interface import Call
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.enclave.serving.session import Resources, Session
from semiopen.vendor_sdk.sealing.graph.late_widening import late_onnx_engine
from support.engines import load_on, opened, pack_for
from support.processes import wait_until
from support.tiny import generated, prompts, save_model

pytestmark = pytest.mark.slow


def test_the_graph_is_sealed_and_holds_no_weight_or_path(onnx_package, package):
    entries = opened(onnx_package)
    data = bytes(entries[GRAPH_ENTRY].data)
    graph = onnx.load_from_string(data).graph
    external = {t.name for t in graph.initializer if t.data_location == t.EXTERNAL}
    assert external == opened(package).keys() - {"__semiopen__.config"}
    assert max(len(tensor.raw_data) for tensor in graph.initializer) <= 64
    assert b".py" not in data
    assert [node.op_type for node in graph.node].count("Attention") == 2
    assert b"RMSNormalization" in data
    assert not any(b"RMSNormalization" in path.read_bytes() for path in onnx_package.iterdir())
    assert (semiopen.inspect(onnx_package).has_onnx, semiopen.inspect(package).has_onnx) == (
        True,
        False,
    )


def run_in(folder, script, *arguments):
    """In a new process, whose home and temporary files are in a new folder."""
    folder.mkdir()
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(folder))
    usual = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, cwd=folder, env=usual | places, timeout=120)


def test_the_enclave_imports_no_torch_and_writes_no_file(onnx_package, stock, tmp_path):
    script = """
import json, sys, threading, time, numpy as np, pathlib, semiopen
from semiopen.runtime.client.connection import connect_to_first
from semiopen.runtime.client.steps import make_step
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.client.remote_enclaves import _endpoints, read_connection_file
serve = lambda: semiopen.serve_enclave(*sys.argv[1:], listen=["127.0.0.1:0"])
threading.Thread(target=serve, daemon=True).start()
while not pathlib.Path(sys.argv[2]).exists():
    time.sleep(0.05)
step = make_step(Tokens(np.array([[5, 6]]), None, None), "float32", None, False, [])
endpoints = _endpoints(sys.argv[2], read_connection_file(sys.argv[2]))
_, output = connect_to_first(endpoints).step(*step, 1 << 20)
print(json.dumps([np.frombuffer(output, "f4").tolist(), list(sys.modules)]))
"""
    empty = tmp_path / "empty"
    values, modules = json.loads(run_in(empty, script, onnx_package, tmp_path / "enclave.json"))
    expected = stock(torch.tensor([[5, 6]]), output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(torch.tensor(values), expected.flatten())
    assert "onnxruntime" in modules
    assert not {"torch", "transformers", "onnx"} & set(modules)
    assert not any(empty.iterdir())


def test_packing_starts_no_telemetry(tmp_path):
    run_in(tmp_path / "empty", "import semiopen.vendor_sdk.sealing.graph.check")
    assert not list(tmp_path.rglob(".onnxruntime"))  # Where it would keep its device id.


def test_the_torch_engine_can_be_asked_for(source, stock, tmp_path, package_copy, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_ENGINE", "torch")
    model = load_on("torch", pack_for("onnx", source, tmp_path / "out"))
    assert generated(model, prompts()) == generated(stock, prompts())
    monkeypatch.setenv("SEMIOPEN_ENGINE", "onnx")
    with pytest.raises(semiopen.EnclaveError, match="packed with --onnx"):
        load_on("onnx", pack_for("torch", source, tmp_path / "plain"))


def test_a_long_prompt_goes_in_pieces_to_the_same_result(onnx_package, stock, monkeypatch):
    monkeypatch.setattr(onnx_engine, "_TOKENS_AT_ONCE", 4)
    ids, positions = prompts(2, 11), torch.arange(11).repeat(2, 1) % 7
    tokens = Tokens(ids.numpy(), positions.numpy(), None)
    output, _ = onnx_engine.OnnxEngine(opened(onnx_package)).run(tokens, "float32", None, False)
    expected = stock(ids, position_ids=positions, use_cache=False, output_hidden_states=True)
    actual = torch.frombuffer(output, dtype=torch.float32)
    torch.testing.assert_close(actual, expected.hidden_states[2].flatten())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_output_is_rounded_as_torch_rounds(dtype):
    ties = 1 + torch.arange(64) / 256
    values = torch.cat([ties, -ties, torch.randn(1000) * 100, torch.tensor([0, torch.inf])])
    rounded = torch.frombuffer(
        onnx_engine._rounded(values.numpy(), dtype), dtype=getattr(torch, dtype)
    )
    assert rounded.equal(values.to(rounded.dtype))


@pytest.mark.parametrize(
    ("name", "broken", "case"),
    [
        ("visible", lambda real: lambda bits, *rest: real(bits | True, *rest), "with padding"),
        ("sequence_numbers", lambda real: lambda positions: 0 * positions, "on packed"),
    ],
)
def test_a_graph_that_differs_from_torch_is_refused(
    source, tmp_path, monkeypatch, name, broken, case
):
    monkeypatch.setattr(onnx_engine, name, broken(getattr(onnx_engine, name)))
    with pytest.raises(semiopen.UnsupportedModelError, match=f"{case}.* without --onnx"):
        pack_for("onnx", source, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_sliding_windows_and_cache_order_are_checked_with_bf16_weights(tmp_path, monkeypatch):
    source = save_model(tmp_path / "source", "mistral", dtype=torch.bfloat16)
    model = load_on("onnx", pack_for("onnx", source, tmp_path / "good", 1), dtype="float32")
    stock = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    assert generated(model, prompts()) == generated(stock, prompts())
    select, visible = onnx_engine._Memory.select, onnx_engine.visible
    with monkeypatch.context() as patch:
        patch.setattr(onnx_engine._Memory, "select", lambda s, rows, n: select(s, sorted(rows), n))
        with pytest.raises(semiopen.UnsupportedModelError, match="reordered"):
            pack_for("onnx", source, tmp_path / "out", 1)
    # Only where there is no padding, so that the probes with it pass.
    monkeypatch.setattr(
        onnx_engine, "visible", lambda *a: visible(*a[:-1], None if a[0].all() else a[-1])
    )
    with pytest.raises(semiopen.UnsupportedModelError, match="on a long prompt"):
        pack_for("onnx", source, tmp_path / "out", 1)


def test_a_model_that_has_no_graph_is_refused(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0}
    with pytest.raises(semiopen.UnsupportedModelError, match="rotary scaling"):
        pack_for("onnx", save_model(tmp_path / "source", rope_parameters=rotary), tmp_path / "out")


def test_the_check_holds_no_matrix_in_fp32_and_gets_the_enclaves_answers(tmp_path, monkeypatch):
    source = save_model(tmp_path / "source", "mistral", dtype=torch.bfloat16)
    unsealed = opened(pack_for("onnx", source, tmp_path / "package", 1))
    tokens, session = Tokens(prompts(2).numpy(), None, None), onnx_engine.ort.InferenceSession

    def saving(graph, options, **rest):
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        return session(graph, options, **rest)

    def answer(engine):
        return np.frombuffer(engine.run(tokens, "float32", None, False)[0], "f4")

    def wide_matrices():
        held = onnx.load(tmp_path / "loaded.onnx", load_external_data=False).graph.initializer
        return sum(len(each.dims) == 2 and each.data_type == each.FLOAT for each in held)

    monkeypatch.setattr(onnx_engine.ort, "InferenceSession", saving)
    expected = answer(onnx_engine.OnnxEngine(unsealed))
    assert wide_matrices() == 7
    np.testing.assert_allclose(answer(late_onnx_engine(unsealed)), expected, atol=1e-4)
    assert wide_matrices() == 0


def test_a_token_that_sees_nothing_learns_nothing_of_the_others_in_its_step(onnx_package):
    engine = onnx_engine.OnnxEngine(opened(onnx_package))
    short, long = (
        engine.run(Tokens(prompts(1, n).numpy(), None, None), "float32", None, True)[1]
        for n in (3, 40)
    )
    blind = Tokens(np.array([[7]]), None, np.zeros((1, 4), bool))
    calls = [Call(blind, "float32", short), Call(Tokens(blind.ids, None, None), "float32", long)]
    merged, alone = engine.run_together(calls)[0][0], engine.run(blind, "float32", short, True)[0]
    np.testing.assert_allclose(np.frombuffer(merged, "f4"), np.frombuffer(alone, "f4"), atol=1e-5)


@pytest.mark.parametrize("kind", ["onnx", "torch"])
def test_waiting_clients_go_together_and_each_gets_its_own_answer(kind, onnx_package, stock):
    unsealed = opened(onnx_package)
    engine = TorchEngine(unsealed, 2) if kind == "torch" else onnx_engine.OnnxEngine(unsealed)
    engine.batching("float32")  # Its probe's passes are not to be counted.
    resources, texts = Resources(engine), [prompts(1 + n % 2, 5 + 3 * n, seed=n) for n in range(6)]
    sessions = [Session(resources) for _ in texts]

    def send(number, ids, past=None):
        step, body = make_step(Tokens(ids.numpy(), None, None), "float32", past, True, [])
        with sessions[number].step(step, bytearray(body)) as (output, state):
            return torch.tensor(np.frombuffer(output, np.float32)), state

    def advance(number, state, left):
        ids = texts[number]
        past = Past(state=state, rows=list(range(len(ids))), length=ids.shape[1] - left)
        output, state = send(number, ids[:, -left][:, None], past)
        expected = stock(ids, output_hidden_states=True).hidden_states[2][:, -left]
        torch.testing.assert_close(output, expected.flatten())
        return state

    states = [send(number, ids[:, :-3])[1] for number, ids in enumerate(texts)]
    run, together, sizes, gate = engine.run, engine.run_together, [], threading.Event()

    def failing(calls):
        sizes.append(-len(calls))
        raise RuntimeError

    engine.run = lambda *given: gate.wait(60) and run(*given)
    merging = [lambda calls: sizes.append(len(calls)) or together(calls)] * 2 + [failing]
    for left, engine.run_together in zip((3, 2, 1), merging, strict=True):
        gate.clear()
        with ThreadPoolExecutor(7) as pool:
            pool.submit(send, 0, prompts())  # Keeps the engine busy while the others arrive.
            wait_until(lambda: resources.scheduler._is_busy)
            futures = [pool.submit(advance, n, state, left) for n, state in enumerate(states)]
            wait_until(lambda: len(resources.scheduler._queue) == 7)
            gate.set()
        states = [future.result() for future in futures]
    assert sizes == [6, 6, -6]
