"""The enclave's cache and memory limits, with a real engine and no process."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.formats.errors import StateGoneError
from semiopen.formats.wire.frames import Past, Tokens
from semiopen.runtime.client.steps import make_step
from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.enclave.serving.limits import Limits
from semiopen.runtime.enclave.serving.session import Resources, Session
from support.engines import opened, pack_for
from support.tiny import prompts, save_model

pytestmark = pytest.mark.slow

TOKEN_BYTES = 256  # Two layers' keys and values, each of two heads of 8 in fp32.


@pytest.fixture(scope="module", params=["torch", "onnx"])
def engine(request, onnx_package):
    unsealed = opened(onnx_package)
    return TorchEngine(unsealed, 2) if request.param == "torch" else OnnxEngine(unsealed)


def send(session, ids, past=None, keep=True, release=(), positions=None, attended=None):
    tokens = Tokens(*(t if t is None else t.numpy() for t in (ids, positions, attended)))
    step, body = make_step(tokens, "float32", past, keep, list(release))
    with session.step(step, bytearray(body)) as (output, state):
        return torch.tensor(np.frombuffer(output, np.float32)).view(*ids.shape, -1), state


def after(state, length, rows=(0,)):
    return Past(state=state, rows=list(rows), length=length)


def used(resources):
    return resources.meter.status_fields()["tokens_used"]


def test_a_continued_state_takes_no_room_and_can_be_continued_again(engine):
    resources = Resources(engine, Limits(cache_bytes=25 * TOKEN_BYTES))
    session = Session(resources)
    _, prefix = send(session, prompts(1, 20))
    first, _ = send(session, prompts(1, 4, seed=2), after(prefix, 20))
    assert resources.states.nbytes == 24 * TOKEN_BYTES
    assert send(session, prompts(1, 4, seed=2), after(prefix, 20))[0].equal(first)
    with pytest.raises(semiopen.EnclaveError, match="does not have"):
        send(session, prompts(1, 1), after(prefix, 21))


def test_a_kept_prefix_does_not_pin_what_was_made_from_it(engine):
    session = Session(Resources(engine, Limits(cache_bytes=40 * TOKEN_BYTES)))
    _, prefix = send(session, prompts(1, 18))
    expected, chat = send(session, prompts(1, 12, seed=2), after(prefix, 18))
    _, other = send(session, prompts(1, 20), release=[chat])
    send(session, prompts(1, 1), after(other, 20), keep=False)
    again, _ = send(session, prompts(1, 12, seed=2), after(prefix, 18), keep=False)
    torch.testing.assert_close(again, expected)


def test_the_least_recently_used_live_state_is_evicted(engine):
    session = Session(Resources(engine, Limits(cache_bytes=25 * TOKEN_BYTES)))
    first, second = (send(session, prompts())[1] for _ in range(2))
    send(session, prompts(1, 1), after(first, 10), keep=False)
    send(session, prompts())
    send(session, prompts(1, 1), after(first, 10), keep=False)
    with pytest.raises(StateGoneError):
        send(session, prompts(1, 1), after(second, 10))


@settings(max_examples=25, deadline=None)
@given(st.data())
def test_any_branching_gives_the_stock_states_and_frees_all_in_the_end(engine, stock, data):
    resources = Resources(engine)
    session = Session(resources)
    texts = {send(session, prompts(2, 4))[1]: prompts(2, 4)}
    for seed in range(8):
        state = data.draw(st.sampled_from(range(len(texts))).map(list(texts).__getitem__))
        rows = data.draw(st.sampled_from([[0, 1], [0, 1], [1, 0], [1, 1]]))
        length = texts[state].shape[1] - data.draw(st.sampled_from([0, 0, 1]))
        whole = torch.hstack([texts[state][rows, :length], prompts(2, 2, seed)])
        release = [each for each in texts if each != state and data.draw(st.booleans())]
        output, new = send(session, whole[:, -2:], after(state, length, rows), release=release)
        expected = stock(whole, output_hidden_states=True).hidden_states[2][:, -2:]
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)
        texts = {key: text for key, text in texts.items() if key not in release} | {new: whole}
    send(session, prompts(), keep=False, release=texts)
    assert resources.states.nbytes == 0


def test_a_call_whose_state_goes_as_it_waits_is_not_charged(engine, monkeypatch):
    resources = Resources(engine)
    session, run = Session(resources), resources.scheduler.run
    _, state = send(session, prompts())
    monkeypatch.setattr(resources.scheduler, "run", lambda *given: session.close() or run(*given))
    with pytest.raises(StateGoneError):
        send(session, prompts(1, 5), after(state, 10))
    assert used(resources) == 10


def test_a_cache_that_cannot_fit_is_refused_before_it_is_charged(engine):
    resources = Resources(engine, Limits(cache_bytes=20 * TOKEN_BYTES))
    session = Session(resources)
    _, state = send(session, prompts(2, 10))
    with pytest.raises(semiopen.EnclaveError, match=r"past the enclave's limit.*--cache-mib"):
        send(session, prompts(2, 1), after(state, 10, [0, 1]))
    assert used(resources) == 20
    send(session, prompts(2, 1), after(state, 10, [0, 1]), keep=False)


def tight_for(engine, ids):
    """Resources with too little memory for these tokens in one pass."""
    step, _ = make_step(Tokens(ids.numpy(), None, None), "float32", None, True, [])
    allowed = int(0.8 * engine.memory_needed(step, ids.shape[1]))
    return Resources(engine, Limits(step_bytes=allowed))


@pytest.mark.parametrize(
    ("kind", "family"),
    [("onnx", "llama"), *(("torch", name) for name in ("llama", "gemma2", "opt", "bloom"))],
)
def test_a_prompt_past_the_memory_limit_goes_in_pieces(kind, family, tmp_path):
    source = save_model(tmp_path / "source", family)
    unsealed = opened(pack_for(kind, source, tmp_path / "package"))
    engine = TorchEngine(unsealed, 2) if kind == "torch" else OnnxEngine(unsealed)
    ids, attended = prompts(2, 201), torch.ones(2, 201, dtype=torch.bool)
    attended[0, :70] = False
    stock = AutoModelForCausalLM.from_pretrained(source)
    expected = stock(ids, attention_mask=attended.long(), output_hidden_states=True)
    resources = tight_for(engine, ids[:, :200])
    session = Session(resources)
    first, state = send(session, ids[:, :200], attended=attended[:, :200])
    last, _ = send(session, ids[:, 200:], after(state, 200, [0, 1]), attended=attended)
    actual = torch.hstack([first, last])[attended]
    torch.testing.assert_close(actual, expected.hidden_states[2][attended], atol=1e-4, rtol=0)
    assert used(resources) == 402


@pytest.mark.parametrize("cause", ["packed", "rotary"])
def test_what_pieces_would_change_is_refused_instead(cause, tmp_path):
    scaled = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    source = save_model(tmp_path / "source", **scaled if cause == "rotary" else {})
    engine = TorchEngine(opened(pack_for("torch", source, tmp_path / "package")), 2)
    ids, positions = prompts(1, 200), torch.arange(200)[None] % (90 if cause == "packed" else 200)
    with pytest.raises(semiopen.EnclaveError, match="--step-mib"):
        send(Session(tight_for(engine, ids)), ids, keep=False, positions=positions)
