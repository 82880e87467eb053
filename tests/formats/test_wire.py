"""The bytes of protocol 2, which no release may change."""

import numpy as np
import pytest

import semiopen
from semiopen.formats.wire import frames
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.client.steps import Continuation, make_ragged_step
from support.parsers import RAGGED_BODY, RAGGED_REPLY, RAGGED_STEP


def test_a_ragged_step_is_written_and_read_as_it_was_released():
    past = frames.Past(state="ab" * 16, rows=[0], length=7)
    sequences = [Continuation(np.array([5, 258]), None), Continuation(np.array([9]), past)]
    step, body = make_ragged_step(sequences, "bfloat16", ["cd" * 16])
    assert (step.to_bytes(), body) == (RAGGED_STEP, RAGGED_BODY)
    assert frames.parse_step(RAGGED_STEP, 2) == step
    assert frames.decode_ragged_ids(step, bytearray(RAGGED_BODY)).tolist() == [5, 258, 9]
    with pytest.raises(semiopen.FormatError, match="does not fit its header"):
        frames.decode_ragged_ids(step, bytearray(RAGGED_BODY[:-4]))


def test_its_reply_is_written_and_read_as_it_was_released():
    gone = Problem(code="state_gone", message="Gone.")
    reply = frames.Reply(sequences=[frames.Outcome(state="ef" * 16), frames.Outcome(problem=gone)])
    assert reply.to_bytes() == RAGGED_REPLY
    assert frames.Reply.parse(RAGGED_REPLY, "It") == reply


def test_any_other_reply_is_as_in_protocol_1():
    assert frames.Reply().to_bytes() == b'{"problem":null,"state":null,"status":null,"notices":{}}'


@pytest.mark.parametrize("field", ["has_positions", "has_padding", "keep", "inputs_embeds"])
def test_nothing_else_crosses_in_a_ragged_step(field):
    for place in (b'"dtype"', b'"length":2'):
        header = RAGGED_STEP.replace(place, f'"{field}":true,'.encode() + place)
        with pytest.raises(semiopen.FormatError, match=field):
            frames.parse_step(header, 2)


def test_the_largest_ragged_step_fits_a_header():
    past = frames.Past(state="ab" * 16, rows=[frames.MAX_BATCH - 1], length=frames.MAX_LENGTH)
    step = frames.RaggedStep(
        dtype="float32/bfloat16",
        sequences=[frames.StepSequence(length=frames.MAX_LENGTH, past=past)] * frames.MAX_SEQUENCES,
        release=["ab" * 16] * frames.MAX_RELEASES,
    )
    assert len(step.to_bytes()) < frames.MAX_HEADER_BYTES
