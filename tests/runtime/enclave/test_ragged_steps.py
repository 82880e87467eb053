"""Ragged steps against the enclave's limits, meter and cache, with a real engine and no process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import semiopen
from semiopen.formats.errors import StateGoneError
from semiopen.formats.wire.frames import MAX_HEADER_BYTES, MAX_SEQUENCES, Outcome, Reply, Tokens
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.engines import torch_rows
from semiopen.runtime.enclave.engines.interface import Call
from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.enclave.serving.limits import Limits
from semiopen.runtime.enclave.serving.session import Resources, Session
from support.engines import opened, pack_for
from support.ragged import advance, counting_passes, following, send_each
from support.tiny import VOCABULARY, prompts, save_model

pytestmark = pytest.mark.slow

TOKEN_BYTES = 256  # Two layers' keys and values, each of two heads of 8 in fp32.


@pytest.fixture(scope="module", params=["torch", "onnx"])
def engine(request, onnx_package):
    unsealed = opened(onnx_package)
    engine = TorchEngine(unsealed, 2) if request.param == "torch" else OnnxEngine(unsealed)
    engine.batching("float32")
    engine.passes = counting_passes(engine)
    return engine


def beginning(*texts):
    return list(map(following, texts))


def used(resources):
    return resources.meter.status_fields()["tokens_used"]


@torch.no_grad()
def assert_is_stock(output, stock, ids):
    expected = stock(ids[None], output_hidden_states=True).hidden_states[2][0, -len(output) :]
    np.testing.assert_allclose(output, expected, atol=1e-4)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.data())
def test_any_forks_and_crops_give_the_stock_values_and_free_all_in_the_end(engine, stock, data):
    resources = Resources(engine)
    session, texts = Session(resources), {None: prompts(1, 0)[0]}
    for seed in range(6):
        chosen = data.draw(st.lists(st.sampled_from(range(len(texts))), min_size=2, max_size=4))
        sequences, wholes = [], []
        for number, state in enumerate(list(texts)[-1 - index] for index in chosen):
            length = state and max(1, len(texts[state]) - data.draw(st.sampled_from([0, 0, 2])))
            new = prompts(1, data.draw(st.sampled_from([1, 1, 3, 33])), 4 * seed + number)[0]
            sequences.append(following(new, state, length))
            wholes.append(torch.cat([texts[state][:length], new]))
        for whole, (output, state) in zip(wholes, send_each(session, sequences), strict=True):
            assert_is_stock(output, stock, whole)
            texts[state] = whole
    send_each(session, [following([-1])], release=filter(None, texts))
    assert resources.states.nbytes == 0


def test_clients_that_race_each_get_their_own_values(engine, stock):
    resources = Resources(engine)
    texts = [prompts(3, 60, seed) for seed in range(5)]

    def decode(number):
        session, pasts = Session(resources), {}
        steps = [(2 + number, 9, 20), *[(1, 1, 1)] * 6, (12, 10, number), (1, 1, 1)]
        outputs = [
            each for sizes in steps for each in advance(session, texts[number], pasts, sizes)
        ]
        session.close()
        return [np.vstack([out for row, _, out in outputs if row == n]) for n in range(3)]

    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(decode, range(5)))
    for ids, outputs in zip(texts, results, strict=True):
        for row, output in zip(ids, outputs, strict=True):
            assert_is_stock(output, stock, row[: len(output)])
    assert used(resources) == sum(len(output) for outputs in results for output in outputs)
    assert resources.states.nbytes == 0


def test_hundreds_of_sequences_decode_in_little_more_than_their_own_memory(engine, stock):
    texts, pasts = prompts(200, 70), {}
    resources = Resources(engine, Limits(cache_bytes=200 * (70 + 33) * TOKEN_BYTES))
    session = Session(resources)
    for length in (34, 1, 1, 1, 31, 1, 1):
        engine.passes.clear()
        outputs = [output for _, _, output in advance(session, texts, pasts, [length] * 200)]
    assert engine.passes == [64, 64, 64, 8]
    assert used(resources) == texts.numel()
    for number in (0, 199):
        assert_is_stock(outputs[number], stock, texts[number])


def test_a_long_prompt_or_past_is_not_padded_against_short_ones(engine):
    session, texts, pasts = Session(Resources(engine)), prompts(6, 3001), {}
    list(advance(session, texts, pasts, (10, 20, 200, 240, 3000, 0)))
    engine.passes.clear()
    list(advance(session, texts, pasts, (1, 1, 1, 1, 1, 100)))
    assert engine.passes == [4, 1, 1]


def test_each_refusal_is_one_sequences_and_is_not_charged(engine, stock):
    resources = Resources(engine, Limits(cache_bytes=100 * TOKEN_BYTES, step_bytes=4 << 20))
    session, ids = Session(resources), prompts(1, 12)[0]
    ((_, state),) = send_each(session, [following(ids[:10])])
    refused = {
        "no longer holds": following([5], "ab" * 16, 3),
        "does not have": following([5], state, 11),
        "outside the vocabulary": following([VOCABULARY]),
        "raise --cache-mib": following([5] * 101),
        "raise --step-mib": following([5] * 50_000),
        "A sequence may hold": following([5], state, 1 << 20),
    }
    *errors, (output, _) = send_each(session, [*refused.values(), following(ids[10:], state, 10)])
    for words, error in zip(refused, errors, strict=True):
        assert words in str(error)
        outcomes = [Outcome(problem=Problem.from_error(error))] * MAX_SEQUENCES
        assert len(Reply(sequences=outcomes).to_bytes()) < MAX_HEADER_BYTES * 0.7
    assert_is_stock(output, stock, ids)
    assert used(resources) == 12


def test_a_step_that_the_lease_cannot_cover_computes_nothing(engine, monkeypatch):
    def spend(tokens):
        raise semiopen.LicenseError(f"This call has {tokens} tokens.")

    resources = Resources(engine)
    monkeypatch.setattr(resources.meter, "spend", spend)
    engine.passes.clear()
    with pytest.raises(semiopen.LicenseError, match="has 5 tokens"):
        send_each(Session(resources), beginning([5, 6], [-1], [7, 8, 9]))
    assert (engine.passes, resources.states.nbytes) == ([], 0)


def test_a_step_with_nothing_to_compute_leaves_the_meter_alone(engine, monkeypatch):
    """To spend no tokens would wait behind other calls, and clear the notice of a spent lease."""
    resources, spent = Resources(engine), []
    monkeypatch.setattr(resources.meter, "spend", spent.append)
    assert "vocabulary" in send_each(Session(resources), beginning([-1]))[0].message
    assert spent == []


def test_a_state_that_just_fits_the_cache_is_kept(engine):
    session = Session(Resources(engine, Limits(cache_bytes=25 * TOKEN_BYTES)))
    _, (_, state) = send_each(session, beginning([5] * 20, [6] * 20))
    assert isinstance(send_each(session, [following([5], state, 20)])[0], tuple)


def test_a_state_that_only_lent_a_prefix_is_not_the_first_to_go(engine):
    session = Session(Resources(engine, Limits(cache_bytes=50 * TOKEN_BYTES)))
    old, lender = (send_each(session, [following([5] * 20)])[0][1] for _ in range(2))
    send_each(session, [following([6] * 10, lender, 4)])
    assert isinstance(send_each(session, [following([5], old, 20)])[0], StateGoneError)
    assert isinstance(send_each(session, [following([5], lender, 20)])[0], tuple)


def test_a_sequence_past_the_models_context_fails_alone_and_is_charged(tmp_path):
    """Or a client could have any text computed for nothing, by ending it past the context."""
    source = save_model(tmp_path / "source", "gpt2")
    resources = Resources(TorchEngine(opened(pack_for("torch", source, tmp_path / "out")), 2))
    session = Session(resources)
    (_, full), (_, short) = send_each(session, beginning([5] * 256, [5] * 250))
    failed, fine = send_each(session, [following([5], full, 256), following([5], short, 250)])
    assert "failed on this input (IndexError)" in failed.message
    assert isinstance(fine, tuple)
    assert used(resources) == 508


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32/bfloat16"])
def test_narrow_dtypes_share_a_pass_too(onnx_package, dtype):
    engine = TorchEngine(opened(onnx_package), 2)
    assert engine.batching(dtype).pads_pasts
    texts = [prompts(1, length, length).numpy() for length in (5, 40)]
    pasts = [engine.run(Tokens(ids[:, :-1], None, None), dtype, None, True)[1] for ids in texts]
    steps = [Tokens(ids[:, -1:], None, None) for ids in texts]
    results = engine.run_together(list(map(Call, steps, [dtype] * 2, pasts)))
    for ids, (output, _) in zip(texts, results, strict=True):
        found = torch.frombuffer(output, dtype=getattr(torch, dtype.partition("/")[0])).float()
        whole = engine.run(Tokens(ids, None, None), "float32", None, False)[0]
        expected = torch.frombuffer(whole, dtype=torch.float32)[-32:]
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_decoding_copies_no_past_into_a_batch_again(engine, monkeypatch):
    session, texts, pasts = Session(Resources(engine)), prompts(3, 30), {}
    for lengths in ((5, 9, 14), (1, 1, 1)):
        list(advance(session, texts, pasts, lengths))
    monkeypatch.delattr(torch_rows, "_built")  # A pass that failed would be made again, apart.
    monkeypatch.delattr(OnnxEngine, "_side_by_side")
    engine.passes.clear()
    for length in (1, 3):
        list(advance(session, texts, pasts, [length] * 3))
    assert engine.passes == [3, 3]
