"""Each sample's loss with the bottom layers, or the whole model, drawn at random."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pad_sequence

from semiopen.runtime.architecture.layer_output import token_shape
from semiopen.vendor_sdk.solid.random_weights import randomised
from semiopen.vendor_sdk.streaming.streamed_model import LayerCall, StreamedModel, apart

SEEDS = (20, 42, 1234)

_BLOCK_BYTES = 256 << 20  # Hidden states in flight, over all seeds.
_KEPT_PREFIX_BYTES = 256 << 20  # Hidden states kept for the next depth; others are recomputed.
_LOGIT_BYTES = 32 << 20
_BATCH_TOKENS = 1024

_States = list[torch.Tensor]  # For each batch of a block: [batch, length, width].
_Calls = list[list[LayerCall]]  # For each batch of a block, and each layer.
Tick = Callable[[], None]  # Called once for each layer that one seed's states pass through.


@dataclass
class Block:
    """Samples that pass through each layer together, so that it is read or drawn once for all."""

    samples: Sequence[list[int]]
    batches: list[list[int]] = field(init=False)  # Indexes into `samples`.
    prefix: tuple[int, list[_States]] | None = None  # A depth, and each seed's states there.

    def __post_init__(self) -> None:
        # Longest first, with a new batch whenever padding would waste a tenth of a large one.
        self.batches = []
        for index in sorted(range(len(self.samples)), key=lambda i: -len(self.samples[i])):
            batch = [*self.batches[-1], index] if self.batches else []
            padded = len(batch) * len(self.samples[batch[0]]) if batch else 0
            waste = padded - sum(len(self.samples[i]) for i in batch)
            if batch and padded <= _BATCH_TOKENS and waste <= max(16, padded // 10):
                self.batches[-1] = batch
            else:
                self.batches.append([index])

    def batch_ids(self) -> Iterator[torch.Tensor]:
        # Padded on the right, where causal attention keeps it from every real token.
        for batch in self.batches:
            yield pad_sequence([torch.tensor(self.samples[i]) for i in batch], batch_first=True)


class Scorer:
    """Every loss is a float64 tensor [seeds, samples], summed over each sample's tokens."""

    def __init__(self, model: StreamedModel) -> None:
        self._model = model
        self._token_bytes = 4 * math.prod(token_shape(model.checkpoint.config)) * len(SEEDS)
        self._kept_bytes = 0

    def blocks(self, samples: Sequence[list[int]]) -> list[Block]:
        groups: list[list[list[int]]] = [[]]
        size = 0
        for sample in samples:
            if groups[-1] and size + len(sample) * self._token_bytes > _BLOCK_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(sample)
            size += len(sample) * self._token_bytes
        return [Block(group) for group in groups if group]

    @torch.no_grad()
    def wholly_random(self, block: Block, tick: Tick) -> torch.Tensor:
        model = self._model
        losses = []
        for seed in SEEDS:
            with randomised(model, None, seed):
                states, calls = self._embed(block)
            for index in range(len(model.layers)):
                self._advance(randomised(model, index, seed), index, [states], [calls], tick)
            with randomised(model, None, seed):
                losses.append(self._losses(block, states))
        return torch.stack(losses)

    @torch.no_grad()
    def random_below(self, depth: int, block: Block, tick: Tick) -> torch.Tensor:
        model = self._model
        with model.loaded(None):
            embedded, calls = self._embed(block)
        start, prefixes = block.prefix or (0, [embedded] * len(SEEDS))
        tracks = [list(states) for states in prefixes]
        del embedded, prefixes
        calls_of = [list(map(apart, calls)) for _ in SEEDS]
        for index in range(start, depth):
            for seed, states, own in zip(SEEDS, tracks, calls_of, strict=True):
                self._advance(randomised(model, index, seed), index, [states], [own], tick)
        self._keep_prefix(block, depth, tracks)
        for index in range(depth, len(model.layers)):
            self._advance(model.loaded(index), index, tracks, calls_of, tick)
        with model.loaded(None):
            return torch.stack([self._losses(block, states) for states in tracks])

    def _keep_prefix(self, block: Block, depth: int, tracks: list[_States]) -> None:
        if block.prefix is None:
            size = sum(hidden.nbytes for states in tracks for hidden in states)
            if self._kept_bytes + size > _KEPT_PREFIX_BYTES:
                return
            self._kept_bytes += size
        block.prefix = depth, [list(states) for states in tracks]

    def _embed(self, block: Block) -> tuple[_States, _Calls]:
        pairs = [self._model.embed(ids) for ids in block.batch_ids()]
        return [hidden for hidden, _ in pairs], [calls for _, calls in pairs]

    def _advance(
        self,
        weights: AbstractContextManager[None],
        index: int,
        tracks: list[_States],
        calls_of: list[_Calls],
        tick: Tick,
    ) -> None:
        with weights:
            for states, calls in zip(tracks, calls_of, strict=True):
                for batch, hidden in enumerate(states):
                    states[batch] = self._model.run_layer(index, hidden, calls[batch][index])
                tick()

    def _losses(self, block: Block, states: _States) -> torch.Tensor:
        rows = {
            index: hidden[: len(block.samples[index]) - 1]
            for batch, batch_states in zip(block.batches, states, strict=True)
            for index, hidden in zip(batch, batch_states, strict=True)
        }
        hidden = torch.cat([rows[index] for index in range(len(rows))])  # [tokens, width]
        targets = torch.tensor([t for sample in block.samples for t in sample[1:]]).to(
            hidden.device
        )
        step = max(16, _LOGIT_BYTES // (4 * self._model.checkpoint.config.vocab_size))
        losses = torch.cat(
            [
                torch.nn.functional.cross_entropy(self._model.logits(h), t, reduction="none")
                for h, t in zip(hidden.split(step), targets.split(step), strict=True)
            ]
        )
        by_sample = losses.cpu().double().split([len(sample) - 1 for sample in block.samples])
        return torch.stack([sample.sum() for sample in by_sample])
