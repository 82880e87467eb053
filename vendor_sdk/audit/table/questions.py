"""How a thief spends a budget of query tokens on a table."""

import itertools
from dataclasses import dataclass

import torch

from semiopen.vendor_sdk.audit.attacks.token_rows import Encoder

_CONTEXT_TOKENS = 8
_CONTEXT_SAMPLES = 200
_MOST_CONTEXTS = 16  # A mean of more is hardly any better.


@dataclass(frozen=True)
class Questions:
    """Each context is sent once. Each token then costs one query, as the next step from its cache.

    Every token is asked after the first context, commonest first, then after the second, and so on.
    """

    contexts: torch.Tensor  # [contexts, length]
    order: torch.Tensor  # [vocabulary], the commonest token first.
    asked: int  # Pairs of a context and a token.
    text: torch.Tensor  # [rows, length], which show what earlier tokens change.

    @property
    def row_tokens(self) -> int:
        return self.contexts.numel() + self.asked

    @property
    def tokens(self) -> int:
        return self.row_tokens + self.text.numel()

    @property
    def parts(self) -> tuple[object, ...]:
        return self.contexts, self.order, self.asked, self.text

    def times_asked(self) -> torch.Tensor:
        """[vocabulary]"""
        passes, extra = divmod(self.asked, len(self.order))
        return passes + (self.order.argsort() < extra)


def plan_questions(
    encoder: Encoder,
    encoded: list[list[int]],
    budget: int,
    *,
    most_text: int | None = None,
    most_contexts: int = _MOST_CONTEXTS,
) -> Questions:
    """Up to half the budget goes on the thief's text, `encoded`, and the rest on rows."""
    vocabulary = encoder.vocabulary
    counts = torch.tensor([*encoder.lead, *itertools.chain(*encoded)]).bincount(
        minlength=vocabulary
    )
    # Ties go by id, since most tokenizers number their tokens from common to rare.
    order = counts.argsort(descending=True, stable=True)
    for_text = budget // 2 if most_text is None else min(budget // 2, most_text)
    text = encoder.rows(encoded)[: for_text // encoder.length]
    length = min(_CONTEXT_TOKENS, encoder.length - 1)
    # Repeated, so that even a very short text gives a context.
    windows = encoder.rows(encoded[:_CONTEXT_SAMPLES] * length, length)
    picks = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    left = budget - text.numel()
    contexts = windows[picks[: min(most_contexts, -(-(left - length) // (vocabulary + length)))]]
    asked = min(left - contexts.numel(), len(contexts) * vocabulary)
    return Questions(contexts, order, asked, text if asked else text[:0])
