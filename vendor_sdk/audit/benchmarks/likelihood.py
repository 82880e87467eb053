"""How likely a model finds each continuation of a context, tokenised as lm-eval does it."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from semiopen.formats.errors import DataError

_BATCH_TOKENS = 2048
_BATCH_LOGITS = 1 << 25  # 128 MiB in fp32.
_DEFAULT_LIMIT = 2048

_Tokens = tuple[int, ...]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool


@torch.no_grad()
def likelihoods(model: Any, tokenizer: Any, pairs: Sequence[tuple[str, str]]) -> list[Likelihood]:
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or _DEFAULT_LIMIT
    # Choices of one token, such as A to D, have the same input and share a forward pass.
    targets: defaultdict[_Tokens, list[tuple[int, _Tokens]]] = defaultdict(list)
    for index, (tokens, length) in enumerate(_encoded(tokenizer, pairs)):
        if length > limit:
            raise DataError(
                f"A benchmark has an answer of {length} tokens, and the model reads {limit}.",
                "Shorten that item or remove it.",
            )
        targets[tokens[-limit - 1 : -1]].append((index, tokens[-length:]))
    starts = {row: len(row) - max(len(t) for _, t in wanted) for row, wanted in targets.items()}
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters

    found = [Likelihood(-math.inf, False)] * len(pairs)
    for rows in _batches(starts if can_skip else dict.fromkeys(starts, 0), config.vocab_size):
        width = len(rows[0])
        options = {"logits_to_keep": width - min(map(starts.__getitem__, rows))} if can_skip else {}
        # No token attends to padding on its right, so no mask is needed.
        ids = torch.tensor([row + (0,) * (width - len(row)) for row in rows], device=model.device)
        logits = model(input_ids=ids, use_cache=False, **options).logits
        for row, row_logits in zip(rows, logits, strict=True):
            end = len(row) - width + len(row_logits)
            for index, target in targets[row]:
                scores = row_logits[end - len(target) : end].float().log_softmax(-1)
                wanted = torch.tensor(target, device=scores.device)
                total = scores.gather(1, wanted[:, None]).sum().item()
                if not math.isnan(total):  # A replica's training can diverge.
                    found[index] = Likelihood(total, torch.equal(scores.argmax(-1), wanted))
    return found


def _encoded(tokenizer: Any, pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[_Tokens, int]]:
    """Yield the tokens of each pair, and how many of them are the continuation's."""
    contexts = list(dict.fromkeys(context for context, _ in pairs))
    encoded = dict(zip(contexts, tokenizer(contexts, verbose=False).input_ids, strict=True))
    wholes = tokenizer([context + rest for context, rest in pairs], verbose=False).input_ids
    for (context, rest), whole in zip(pairs, wholes, strict=True):
        head = encoded[context]
        # Without a space between them, the continuation can merge into the context's last token.
        tail = whole[len(head) :] or tokenizer.encode(rest, add_special_tokens=False)
        yield (*head, *tail), len(tail)


def _batches(starts: dict[_Tokens, int], vocabulary: int) -> Iterator[list[_Tokens]]:
    """Group rows, longest first. `starts` has the first position whose logits are computed."""
    batch: list[_Tokens] = []
    first = 0
    for row in sorted(starts, key=lambda row: (-len(row), starts[row])):
        if batch:
            size, width = len(batch) + 1, len(batch[0])
            first = min(first, starts[row])
            if size * width > _BATCH_TOKENS or size * (width - first) * vocabulary > _BATCH_LOGITS:
                yield batch
                batch = []
        if not batch:
            first = starts[row]
        batch.append(row)
    if batch:
        yield batch
