"""Asking `Sequences` as a server would, and checking each answer against the stock model."""

import numpy as np
import torch

from semiopen.runtime.client.sequences import Sequences, Span
from support.tiny import VOCABULARY


def text(length, seed):
    """Those of different seeds differ from their first token on."""
    drawn = np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()
    return [3 + seed % (VOCABULARY - 3), *drawn[1:]]


class Asker:
    def __init__(self, client, stock, depth=2, **options):
        self.client, self.stock, self.depth = client, stock, depth
        width = stock.config.hidden_size
        self.sequences = Sequences(client, "float32", width, **{"can_crop": True, **options})

    def used(self):
        return self.client.status().tokens_used

    def ask(self, *spans):
        """Each span is (key, tokens, start) and perhaps a scope."""
        given = [Span(key, np.array(tokens, np.int32), *rest) for key, tokens, *rest in spans]
        results = self.sequences.outputs(given)
        for span, result in zip(given, results, strict=True):
            if isinstance(result, np.ndarray):
                expected = self._expected(span.tokens)[span.start :]
                # Another token or position changes most values by more than 0.1.
                np.testing.assert_allclose(result.view(np.float32), expected, atol=5e-3, rtol=1e-3)
            span.tokens[:] = 0
        return results

    def answer(self, *spans):
        assert [each for each in self.ask(*spans) if isinstance(each, Exception)] == []

    def cost(self, *spans):
        before = self.used()
        self.answer(*spans)
        return self.used() - before

    def _expected(self, tokens):
        with torch.no_grad():
            ids = torch.from_numpy(tokens).long()[None]
            states = self.stock(ids, output_hidden_states=True, use_cache=False).hidden_states
        return states[self.depth][0].numpy()
