"""Random calls to make-believe enclaves that lose states and connections far more than real ones.

There, a token's output is a checksum of all the tokens so far.
"""

import contextlib
import itertools
import random
import secrets
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from semiopen.formats.errors import LicenseError, StateGoneError
from semiopen.formats.wire.frames import Status
from semiopen.runtime.client.sequences import Sequences, Span, lanes, prefixes
from semiopen.runtime.client.steps import Continued


def checksums(tokens):
    return np.array([zlib.crc32(bytes(tokens[: n + 1])) for n in range(len(tokens))], np.uint32)


class Forgetful:
    protocol = 2
    locator = SimpleNamespace(reconnect_seconds=0)

    def __init__(self, chance, loss, can_crop, lease):
        self.lease = lease
        self.chance, self.loss, self.can_crop = chance, loss, can_crop
        self.states, self.connection_count = {}, 0

    def continue_each(self, sequences, dtype, width):
        if self.chance.random() < self.loss / 10:
            self.states.clear()
            self.connection_count += 1
        if sum(len(each.ids) for each in sequences) > self.lease:
            return [LicenseError("More than a lease.") for _ in sequences]
        return list(map(self._continue, sequences))

    def status(self):
        return Status.model_construct(
            tokens_left=self.lease, license_tokens_left=1 << 30, renewal=None, notices={}
        )

    def release(self, state):
        self.states.pop(state, None)

    def _continue(self, sequence):
        before = []
        if past := sequence.past:
            if self.chance.random() < self.loss or past.state not in self.states:
                self.release(past.state)
                return StateGoneError("Gone.")
            before = self.states[past.state]
            assert past.length <= len(before) if self.can_crop else past.length == len(before)
            before = before[: past.length]
        state = secrets.token_hex(16)
        self.states[state] = tokens = before + sequence.ids.tolist()
        return Continued(memoryview(checksums(tokens)[len(before) :].tobytes()), state)


def run(monkeypatch, seed, loss, can_crop, count, lease, calls=60):
    chance = random.Random(seed)
    enclaves = [Forgetful(random.Random(seed), loss, can_crop, lease) for _ in range(count)]
    monkeypatch.setattr(lanes, "EnclaveClient", lambda enclave, waits: enclave)
    client = SimpleNamespace(locator=SimpleNamespace(each=lambda: enclaves))
    max_bytes = chance.choice([500, 5000, 1 << 20])
    sequences, seen = Sequences(client, "float32", 1, can_crop=can_crop, max_bytes=max_bytes), [[]]
    for _ in range(calls):
        spans = []
        for _ in range(chance.randint(1, 8)):
            kept = chance.choice(seen[-8:])[: chance.choice([100, 100, chance.randint(0, 60)])]
            tokens = kept + chance.choices([5, 6], k=chance.choice([0, 1, 3, 35])) or [5]
            start = min(len(tokens) - 1, chance.choice([len(kept), chance.randrange(len(tokens))]))
            scope = chance.choice([None] * 5 + ["other"])
            spans.append(Span(chance.randrange(6), np.array(tokens, np.int32), start, scope))
            seen.append(tokens)
        for span, output in zip(spans, sequences.outputs(spans), strict=True):
            if isinstance(output, LicenseError):  # Only states carry a sequence across leases.
                assert loss
                assert len(span.tokens) > lease
                continue
            assert output.tobytes() == checksums(span.tokens.tolist())[span.start :].tobytes()
        sequences.finish([chance.randrange(8)])
        for lane, enclave in zip(sequences._lanes, enclaves, strict=True):
            assert_sound(lane.prefixes, enclave)


def assert_sound(kept, enclave):
    held = [each for ordered in kept._sorted.values() for each in ordered]
    assert kept.nbytes == sum(len(each.tokens) + 4 * len(each.outputs) for each in held)
    assert enclave.states.keys() <= {state.handle for each in held for state in each.states}
    for ordered in kept._sorted.values():
        for one, other in itertools.pairwise(ordered):
            assert one.tokens < other.tokens
            assert not other.tokens.startswith(one.tokens)


@pytest.mark.filterwarnings("ignore::semiopen.SemiOpenWarning")
@pytest.mark.parametrize("can_crop", [True, False])
@pytest.mark.parametrize(("loss", "count"), [(0, 1), (0.3, 1), (0.3, 2), (1, 1)])
@pytest.mark.parametrize("lease", [1 << 20, 25])
def test_every_span_gets_its_outputs_and_no_state_leaks(monkeypatch, loss, can_crop, count, lease):
    run(monkeypatch, 0, loss, can_crop, count, lease)


@contextlib.contextmanager
def interrupted_after(lines):
    """Ctrl-C, before so many lines of the bookkeeping have run."""
    countdown, before = itertools.count(lines, -1), sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename != prefixes.__file__ or frame.f_code.co_name.startswith("__"):
            return None
        if event == "line" and not next(countdown):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("can_crop", [True, False])
def test_an_interruption_anywhere_leaves_no_wrong_output(monkeypatch, can_crop):
    enclave = Forgetful(random.Random(0), 0, can_crop, 1 << 20)
    monkeypatch.setattr(lanes, "EnclaveClient", lambda enclave, waits: enclave)
    client = SimpleNamespace(locator=SimpleNamespace(each=lambda: [enclave]))

    def ask(tokens):
        (output,) = sequences.outputs([Span("key", np.array(tokens, np.int32), 0)])
        assert output.tobytes() == checksums(tokens).tobytes()

    for lines in range(150):
        sequences = Sequences(client, "float32", 1, can_crop=can_crop, max_bytes=40)
        ask([1, 2, 3])
        with interrupted_after(lines):
            ask([1, 2, 4, 5])
            ask([1, 2, 4, 5, 6, 7])
        ask([1, 2, 4, 5, 8])
        ask([1, 2, 4, 5, 6, 7, 9])
