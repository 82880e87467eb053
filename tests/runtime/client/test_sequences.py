"""What a server's sequences get, and what they are charged, from a real enclave."""

import random

import numpy as np
import pytest

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.runtime.client.sequences import Span
from support.sequences import Asker, text

ROW_BYTES = 32 * 4


@pytest.fixture(params=[True, False], ids=["croppable", "whole states"])
def new_asker(request, model, stock):
    return lambda **options: Asker(model._stitch.boundary, stock, can_crop=request.param, **options)


@pytest.fixture
def asker(new_asker):
    return new_asker()


def test_each_token_is_charged_once_whatever_key_asks_for_it(asker):
    tokens = text(60, 0)
    assert asker.cost(("a", tokens[:20], 0)) == 20
    assert asker.cost(("a", tokens[:55], 20)) == 35
    assert asker.cost(("a", tokens[:56], 55)) == 1
    assert asker.cost(("a", tokens[:30], 0), ("b", tokens[:56], 16)) == 0
    asker.sequences.finish(["a", "b", "unknown"])
    assert asker.cost(("c", tokens, 32)) == 4
    assert asker.cost(("c", text(9, 1), 8)) == 9


def test_prefixes_are_shared_only_within_a_scope(asker):
    tokens = text(10, 0)
    assert asker.cost(("a", tokens, 0, "one"), ("b", tokens, 0, "two")) == 20
    assert asker.cost(("a", tokens, 0, "three"), ("c", tokens, 0, "two")) == 10


def test_a_prefix_that_is_new_to_several_spans_is_charged_once(asker):
    system = text(40, 0)
    first, second = system + text(5, 1), system + text(7, 2)
    spans = ("b", second, 32), ("a", first, 0), ("a2", first, 0), ("c", system[:20], 0)
    assert asker.cost(*spans) == 40 + 5 + 7
    assert asker.cost(("a", [*first, 5], 45), ("a2", [*first, 5], 45)) == 1
    assert asker.cost(("a", [*first, 5, 6], 46), ("a2", [*first, 5, 7], 46)) == 2


@pytest.mark.parametrize("block", [1, 16, 1000], ids="blocks of {}".format)
def test_a_six_turn_chat_costs_its_distinct_tokens(asker, block):
    chat, charged = [], 0
    for turn in range(6):
        start = max(0, len(chat) - 1) // block * block
        chat += text(30, turn)
        charged += asker.cost((turn, chat, start))
        for token in text(4, 10 + turn):
            chat.append(token)
            charged += asker.cost((turn, chat, len(chat) - 1))
        asker.sequences.finish([turn])
    assert charged == len(chat)


def test_rejected_drafts_cost_little_and_leave_nothing_behind(asker):
    tokens = text(100, 0)
    asker.answer(("a", tokens[:60], 0))
    for length in range(60, 100, 2):
        cost = asker.cost(("a", [*tokens[: length + 2], 1, 1], length))
        assert cost <= 4 + 2  # With whole states, the two accepted tokens are sent again.
    assert asker.sequences._lanes[0].prefixes.nbytes == 102 * (ROW_BYTES + 4)


def test_one_key_cannot_take_back_what_another_left(asker):
    tokens = text(12, 0)
    asker.answer(("a", tokens, 0))
    asker.sequences.finish(["a"])
    asker.answer(("b", [*tokens, 5], 0))
    asker.answer(("b", [*tokens[:4], 1], 4))
    assert asker.cost(("c", tokens, 0)) == 0


def test_finished_sequences_are_evicted_least_recently_used_first(new_asker):
    asker = new_asker(max_bytes=35 * ROW_BYTES)
    for key in (0, 1, 2, 0, 3):
        asker.answer((key, text(10, key), 0))
        asker.sequences.finish([key])
    assert [asker.cost((key, text(10, key), 0)) for key in (0, 2, 3, 1)] == [0, 0, 0, 10]


def test_a_live_sequence_that_does_not_fit_still_continues(new_asker):
    asker, tokens = new_asker(max_bytes=10 * ROW_BYTES), text(50, 0)
    assert asker.cost(("a", tokens[:48], 0)) == 48
    assert asker.cost(("a", tokens[:49], 48)) == 1
    assert asker.sequences._lanes[0].prefixes.nbytes <= 10 * ROW_BYTES
    asker.answer(("a", tokens, 5), ("b", [*tokens[:20], 1], 10))


def test_a_bad_span_fails_alone(asker):
    good, past_the_end, unknown = asker.ask(
        ("a", text(5, 0), 0), ("b", text(5, 1), 5), ("c", [text(5, 0)[0], 100_000, *[7] * 9], 0)
    )
    assert isinstance(good, np.ndarray)
    assert isinstance(past_the_end, SemiOpenError)
    assert "must start within" in str(past_the_end)
    assert isinstance(unknown, EnclaveError)
    assert "vocabulary" in str(unknown)
    (wrapping,) = asker.sequences.outputs([Span("d", np.array([2**32 + 7]), 0)])
    assert "vocabulary" in str(wrapping)
    assert asker.sequences.trouble() is None


@pytest.mark.slow
@pytest.mark.parametrize("max_bytes", [1 << 20, 60 * ROW_BYTES])
def test_any_calls_get_the_stock_outputs(new_asker, max_bytes):
    asker, chance, seen = new_asker(max_bytes=max_bytes), random.Random(0), [[]]
    for _ in range(60):
        spans = []
        for _ in range(chance.randint(1, 4)):
            before = chance.choice(seen[-8:])
            kept = before[: chance.choice([200, 200, chance.randint(0, 60)])]
            tokens = (kept + chance.choices([5, 6], k=chance.choice([0, 1, 3, 35])))[:200] or [5]
            start = min(len(tokens) - 1, chance.choice([len(kept), chance.randrange(len(tokens))]))
            spans.append((chance.randrange(4), tokens, start, chance.choice([None] * 5 + ["s"])))
            seen.append(tokens)
        asker.answer(*spans)
        asker.sequences.finish([chance.randrange(6)])
