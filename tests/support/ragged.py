"""Ragged steps on a session, with no process."""

import numpy as np

from semiopen.formats.wire.frames import Past
from semiopen.runtime.client.steps import Continuation, make_ragged_step


def following(ids, state=None, length=0):
    past = Past(state=state, rows=[0], length=length) if state else None
    return Continuation(np.asarray(ids), past)


def send_each(session, sequences, release=()):
    """For each, an error, or its output [length, width] and its state."""
    step, body = make_ragged_step(sequences, "float32", list(release))
    with session.ragged_step(step, bytearray(body)) as answers:
        return [
            (np.frombuffer(answer[0], "f4").reshape(len(each.ids), -1), answer[1])
            if isinstance(answer, tuple)
            else answer
            for each, answer in zip(sequences, answers, strict=True)
        ]


def advance(session, texts, pasts, lengths):
    """Send so many more tokens of each text. `pasts` has each one's state and length so far."""
    spans, sequences = {}, []
    for number, length in enumerate(lengths):
        if length:
            state, start = pasts.get(number, (None, 0))
            spans[number] = slice(start, start + length)
            sequences.append(following(texts[number][spans[number]], state, start))
    answers = send_each(session, sequences)
    for (number, span), (output, state) in zip(spans.items(), answers, strict=True):
        pasts[number] = state, span.stop
        yield number, span, output


def counting_passes(engine):
    """A list that gains the number of calls in each pass."""
    run, together, passes = engine.run, engine.run_together, []
    engine.run = lambda *given: passes.append(1) or run(*given)
    engine.run_together = lambda calls: passes.append(len(calls)) or together(calls)
    return passes
