"""What a shared pass may take: memory within the limits, and nothing from its padding."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import semiopen
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.enclave.serving.grouping import step_of_size
from semiopen.runtime.enclave.serving.limits import Limits
from semiopen.runtime.enclave.serving.session import Resources, Session
from support.engines import opened, pack_for
from support.processes import wait_until
from support.ragged import advance, counting_passes, following, send_each
from support.tiny import prompts, save_model

pytestmark = pytest.mark.slow


@pytest.fixture
def engine(tmp_path):
    """It has many heads, as released models do, so that their costs stand out."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 16}
    source = save_model(tmp_path / "source", **heads)
    engine = TorchEngine(opened(pack_for("torch", source, tmp_path / "package")), 2)
    engine.batching("float32")
    engine.passes = counting_passes(engine)
    return engine


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.is_tensor(result := func(*args, **kwargs or {})):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def test_long_continuations_build_no_mask_for_each_head(engine):
    session, texts, pasts = Session(Resources(engine)), prompts(2, 700), {}
    list(advance(session, texts, pasts, (200, 150)))
    engine.passes.clear()
    with LargestTensor() as largest:
        together = list(advance(session, texts, pasts, (500, 490)))
    assert engine.passes == [2]
    assert largest.nbytes < engine.memory_needed(step_of_size("float32", 2, 500, 200), 500) / 2
    for number, span, output in together:
        ((alone, _),) = send_each(session, [following(texts[number][: span.stop])])
        np.testing.assert_allclose(output, alone[span], atol=1e-4)


def test_the_spare_room_of_new_states_counts_against_a_pass(engine, monkeypatch):
    together, made = engine.run_together, []

    def measured(calls):
        results = together(calls)
        made.append(sum(state.nbytes for _, state in results))
        return results

    monkeypatch.setattr(engine, "run_together", measured)
    send_each(Session(Resources(engine, Limits(step_bytes=2 << 20))), [following([5])] * 64)
    assert max(made) < 2 << 20


def test_no_clients_states_wait_uncounted_for_a_later_pass(engine, monkeypatch):
    """They enter the cache's budget only once their whole group is done."""
    resources, may_go, run = Resources(engine), threading.Event(), engine.run
    sessions = [Session(resources) for _ in range(3)]
    states = [send_each(each, [following([5] * 50)])[0][1] for each in sessions]
    monkeypatch.setattr(engine, "run", lambda *given: may_go.wait(30) and run(*given))
    engine.passes.clear()
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(send_each, Session(resources), [following([5])])]
        wait_until(lambda: resources.scheduler._is_busy)
        for session, state in zip(sessions, states, strict=True):
            forks = [following([6], state, length) for length in range(1, 41)]
            calls.append(pool.submit(send_each, session, forks))
        wait_until(lambda: resources.meter.status_fields()["tokens_used"] == 150 + 1 + 120)
        may_go.set()
    assert all(isinstance(answer, tuple) for call in calls for answer in call.result())
    assert engine.passes == [1, 40, 40, 40]


def test_outputs_that_will_be_joined_count_twice(engine):
    session = Session(Resources(engine, Limits(step_bytes=2 << 20)))
    with pytest.raises(semiopen.EnclaveError, match="fill its memory"):
        send_each(session, [following([5] * 20)] * 500)  # 1.2 MiB of outputs.


def test_a_token_that_no_sequence_has_cannot_spoil_one(engine):
    session, texts = Session(Resources(engine)), [prompts(1, length)[0] for length in (3, 9)]
    expected = [send_each(session, [following(ids)])[0][0] for ids in texts]
    with torch.inference_mode():  # As a reserved token may overflow in fp16.
        engine._skeleton("float32").stack.owner.get_input_embeddings().weight[0] = torch.inf
    engine.passes.clear()
    answers = send_each(session, list(map(following, texts)))
    assert engine.passes == [2]
    for (output, _), alone in zip(answers, expected, strict=True):
        np.testing.assert_allclose(output, alone, atol=1e-4)
