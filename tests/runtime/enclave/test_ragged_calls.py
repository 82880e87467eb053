"""A client's `continue_each`, against a running enclave, in each protocol."""

import numpy as np
import pytest
import torch

import semiopen
from semiopen.formats.errors import StateGoneError
from semiopen.formats.wire.frames import MAX_SEQUENCES
from semiopen.runtime.client import connection, steps
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.steps import make_ragged_step
from support.ragged import following
from support.tiny import VOCABULARY, prompts

WIDTH = 32


@pytest.fixture(params=[1, 2], ids="protocol-{}".format)
def protocol(request, monkeypatch):
    monkeypatch.setattr(connection, "STEP_PROTOCOLS", (request.param,))
    return request.param


@pytest.fixture
def client(model, vendor_home):
    client = EnclaveClient(model._stitch.boundary.locator)
    yield client
    client._disconnect()


@pytest.fixture
def sent(monkeypatch):
    """Each step that is given to a connection."""
    given, send = [], connection.send_frame

    def recording(peer, header, *body):
        given.extend([header] if hasattr(header, "release") else [])
        send(peer, header, *body)

    monkeypatch.setattr(connection, "send_frame", recording)
    return given


@torch.no_grad()
def assert_is_stock(result, stock, ids, new):
    expected = stock(ids[None], output_hidden_states=True).hidden_states[2][0, -new:]
    np.testing.assert_allclose(np.frombuffer(result.output, "f4"), expected.flatten(), atol=1e-4)


def test_a_refused_sequence_holds_up_no_other(protocol, client, stock, sent):
    first, second = prompts(2, 12)
    (begun,) = client.continue_each([following(first[:9])], "float32", WIDTH)
    sequences = [
        following([5], "ab" * 16, 3),
        following(first[9:], begun.state, 9),
        following([5, VOCABULARY]),
        following(second),
        following([]),
    ]
    gone, continued, unknown, new, empty = client.continue_each(sequences, "float32", WIDTH)
    assert isinstance(gone, StateGoneError)
    assert "outside the vocabulary" in unknown.message
    assert "must add 1 to" in empty.message
    assert_is_stock(continued, stock, first, 3)
    assert_is_stock(new, stock, second, 12)
    assert len(sent) == {1: 5, 2: 2}[protocol]


def test_a_list_past_a_steps_limits_is_split(client, stock, sent, monkeypatch):
    monkeypatch.setattr(steps, "MAX_CALL_TOKENS", 600)
    texts = [*prompts(MAX_SEQUENCES + 1, 1), *prompts(3, 250)]
    results = client.continue_each(list(map(following, texts)), "float32", WIDTH)
    assert [len(step.sequences) for step in sent] == [MAX_SEQUENCES, 3, 1]
    for number in (0, MAX_SEQUENCES - 1, MAX_SEQUENCES, -1):
        assert_is_stock(results[number], stock, texts[number], len(texts[number]))


def test_a_licence_that_refuses_part_way_wastes_nothing(protocol, client, stock, monkeypatch):
    monkeypatch.setattr(steps, "MAX_CALL_TOKENS", 10 if protocol == 2 else 20)
    client.connect()
    step, calls, texts = client._connection.step, [], prompts(4)

    def short_of_tokens(*given):
        calls.append(given)
        if len(calls) == 1:
            return step(*given)
        refusal = semiopen.LicenseError("The lease has 0 left.")
        return connection.Reply(problem=connection.Problem.from_error(refusal)), b""

    client._connection.step = short_of_tokens
    paid, *refused = client.continue_each(list(map(following, texts)), "float32", WIDTH)
    assert_is_stock(paid, stock, texts[0], 10)
    assert [type(each) for each in refused] == [semiopen.LicenseError] * 3
    assert len(calls) == 2  # Each refusal may take half a minute.


def test_a_call_that_raises_part_way_leaves_no_state(protocol, client, monkeypatch):
    monkeypatch.setattr(steps, "MAX_CALL_TOKENS", 10)
    client.connect()
    send, kept = client._send, []

    def lost(*given):
        if kept:
            raise semiopen.EnclaveError("It has gone.")
        reply, output = send(*given)
        kept.append(reply.state or reply.sequences[0].state)
        return reply, output

    client._send = lost
    with pytest.raises(semiopen.EnclaveError, match="has gone"):
        client.continue_each(list(map(following, prompts(2))), "float32", WIDTH)
    del client._send
    (result,) = client.continue_each([following([5], kept[0], 10)], "float32", WIDTH)
    assert isinstance(result, StateGoneError)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_an_enclave_may_come_back_with_another_protocol(client, stock, monkeypatch, before, after):
    monkeypatch.setattr(connection, "STEP_PROTOCOLS", (before,))
    client.connect()
    monkeypatch.setattr(connection, "STEP_PROTOCOLS", (after,))
    client._connection._socket.close()
    texts = prompts(3)
    results = client.continue_each(list(map(following, texts)), "float32", WIDTH)
    assert client._connection.protocol == after
    for result, ids in zip(results, texts, strict=True):
        assert_is_stock(result, stock, ids, 10)


def test_the_enclave_takes_a_ragged_step_only_after_a_login_for_it(protocol, client):
    client.connect()
    client._connection.protocol = 2
    reply, _ = client._connection.step(*make_ragged_step([following([5])], "float32", []), 1 << 20)
    assert (reply.problem and reply.problem.code) == {1: "format", 2: None}[protocol]
