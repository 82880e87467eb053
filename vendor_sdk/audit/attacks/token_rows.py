"""The rows of tokens that a thief sends, and the held-out rows on which replicas are scored."""

import hashlib
import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from semiopen.formats.errors import DataError, SourceError
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.jobs.progress import Progress

_PIECE_CHARACTERS = 4000
_MAX_HELD_OUT_SHARE = 0.2
_SUBSTITUTED_SHARE = 0.25
_SAMPLED_ROWS_AT_ONCE = 64
_PROMPT_TOKENS = 4


def shuffled_pieces(samples: Iterable[str]) -> list[str]:
    """Without repeats, none very long, in an order that is as good as random."""
    pieces: set[str] = set()
    for sample in samples:
        if len(sample) <= _PIECE_CHARACTERS:
            pieces.add(sample)
        else:
            pieces.update(textwrap.wrap(sample, _PIECE_CHARACTERS, replace_whitespace=False))
    return sorted(pieces, key=lambda piece: hashlib.sha256(piece.encode()).digest())


class Encoder:
    """Joins samples with newlines and cuts them into rows, each begun as the tokenizer would."""

    def __init__(self, tokenizer: Any, vocabulary: int, length: int) -> None:
        self._tokenizer, self.vocabulary, self.length = tokenizer, vocabulary, length
        bos = tokenizer.bos_token_id
        self.lead: list[int] = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []

    def encode(self, sample: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            sample + "\n", add_special_tokens=False, verbose=False
        )
        if max(ids, default=0) >= self.vocabulary:
            raise SourceError("The tokenizer gives ids beyond the model's vocabulary.")
        return ids

    def first_tokens(self, samples: Iterable[str], count: int) -> list[list[int]]:
        """As many samples as hold `count` tokens, encoded."""
        encoded = []
        for sample in samples:
            if count <= 0:
                break
            encoded.append(self.encode(sample))
            count -= len(encoded[-1])
        return encoded

    def rows(self, encoded: Iterable[list[int]], length: int | None = None) -> torch.Tensor:
        """[rows, length]. What is left over is dropped."""
        width = (length or self.length) - len(self.lead)
        stream = torch.tensor(list(itertools.chain.from_iterable(encoded)), dtype=torch.long)
        body = stream[: len(stream) // width * width].view(-1, width)
        return torch.hstack([torch.tensor(self.lead).long().expand(len(body), -1), body])


def hold_out(
    encoder: Encoder, pieces: list[str], tokens: int, *, from_queries: bool
) -> tuple[torch.Tensor, list[str]]:
    """The held-out rows, and the pieces that they came from."""
    if from_queries:
        allowed = _MAX_HELD_OUT_SHARE * sum(map(len, pieces))
        totals = itertools.accumulate(map(len, pieces))
        pieces = pieces[: max(1, sum(total <= allowed for total in totals))]
    encoded = encoder.first_tokens(pieces, tokens)
    available = len(encoder.lead) + sum(map(len, encoded))
    if available < 2 + len(encoder.lead):
        raise DataError("The held-out text has under two tokens, so there is nothing to predict.")
    rows = encoder.rows(encoded, min(encoder.length, available))
    return rows[: max(1, tokens // encoder.length)], pieces[: len(encoded)]


def victims_samples(
    victim: Victim, prompts: torch.Tensor, count: int, length: int, progress: Progress
) -> list[list[int]]:
    """`count` rows that the victim writes, each from the first few tokens of a prompt."""
    generator = torch.Generator().manual_seed(0)
    rows: list[list[int]] = []
    starts = range(0, count, _SAMPLED_ROWS_AT_ONCE)
    for number, start in enumerate(starts):
        picked = torch.arange(start, min(count, start + _SAMPLED_ROWS_AT_ONCE)) % len(prompts)
        ids = new = prompts[picked, : min(_PROMPT_TOKENS, length)]
        cache = None
        while ids.shape[1] < length:
            progress("Sampling the model", number * length + ids.shape[1], len(starts) * length)
            with torch.no_grad():
                output = victim.model(
                    input_ids=new.to(victim.device), cache=cache, use_cache=True, logits_to_keep=1
                )
            # By inverting the distribution: multinomial draws a number for every token in it.
            cumulative = output.logits[:, -1].softmax(-1).cumsum(-1).cpu()
            draws = torch.rand(len(ids), 1, generator=generator) * cumulative[:, -1:]
            new, cache = torch.searchsorted(cumulative, draws), output.cache
            ids = torch.hstack([ids, new])
        rows += ids.tolist()
    return rows


def fill_budget(
    encoder: Encoder, natural: torch.Tensor, encoded: list[list[int]], count: int, vocabulary: int
) -> torch.Tensor:
    """`count` rows: the natural ones, and then variations on the text.

    A thief chooses tokens, and gains nothing by sending a row twice. So once the text runs out it
    is shuffled again, and some tokens are drawn from the whole vocabulary.
    """
    generator = torch.Generator().manual_seed(0)

    def variations() -> Iterator[torch.Tensor]:
        copies = -(-encoder.length // sum(map(len, encoded)))
        while True:
            order = torch.randperm(len(encoded), generator=generator).tolist() * copies
            rows = encoder.rows(encoded[index] for index in order)
            swapped = torch.rand(rows.shape, generator=generator) < _SUBSTITUTED_SHARE
            swapped[:, : len(encoder.lead)] = False
            drawn = torch.randint(vocabulary, rows.shape, generator=generator)
            yield from torch.where(swapped, drawn, rows)

    extra = list(itertools.islice(variations(), max(0, count - len(natural))))
    return torch.vstack([natural[:count], *extra])
