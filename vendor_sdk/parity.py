"""Proofs on probe inputs that a model computes the same when it is taken apart."""

from collections.abc import Mapping
from typing import Any

import torch

from semiopen.formats.frames import Dtype, Past
from semiopen.formats.shard import PlainTensor
from semiopen.runtime.client import make_step
from semiopen.runtime.enclave.engine import Tokens
from semiopen.runtime.enclave.session import Session, Workshop
from semiopen.runtime.enclave.torch_engine.anatomy import unsupported
from semiopen.runtime.enclave.torch_engine.bottom import TorchEngine
from semiopen.runtime.stitching import stitch
from semiopen.vendor_sdk.streaming import StreamedModel

_RELATIVE_TOLERANCE = 2e-5  # Of the largest logit.
_CAUSAL_TOLERANCE = 1e-3  # Looser, as it compares calls of different shapes.
_PROBE_LENGTH = 9


class InProcessEnclave:
    """The enclave's session without its process: for the vendor, who holds the weights anyway."""

    def __init__(self, unsealed: Mapping[str, PlainTensor], depth: int) -> None:
        self._session = Session(Workshop(TorchEngine(unsealed, depth)))

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        step, body = make_step(tokens, dtype, past, keep, [])
        with self._session.step(step, bytearray(body)) as (output, state):
            return bytearray(output), state

    def release(self, state: str) -> None:
        """A few probes leave too little behind to matter."""


def check_split(model: StreamedModel, unsealed: Mapping[str, PlainTensor], depth: int) -> None:
    """Refuse the model unless the stitched one matches it. Leaves `model` stitched."""
    with (
        model.refusing_failures("it does not run with padding and a cache"),
        model.whole() as whole,
    ):
        expected = _probe(whole)
    # A token's logits must not depend on the tokens after it, or no cache could be exact.
    shorter, longer = expected[-2 * _PROBE_LENGTH + 1 :].split([_PROBE_LENGTH - 1, _PROBE_LENGTH])
    if (shorter - longer[:-1]).abs().max() > _CAUSAL_TOLERANCE * longer.abs().max():
        raise unsupported(model.checkpoint.config.model_type, "its attention is not causal")
    with model.refusing_failures("it does not run with its bottom layers apart"):
        stitch(model.skeleton.model, depth).boundary = InProcessEnclave(unsealed, depth)
        with model.whole(first_layer=depth) as split:
            actual = _probe(split)
    _compare(model, expected, actual, f"split above layer {depth}")


def check_streaming(model: StreamedModel) -> None:
    """Refuse a model whose layers pass each other more than the hidden states."""
    ids = _probe_ids(model.skeleton.model)[:1].to(model.skeleton.device)
    with model.refusing_failures("it does not run a layer at a time"), torch.no_grad():
        with model.whole() as whole:
            expected = whole(input_ids=ids, use_cache=False).logits[0]
        with model.loaded(None):
            hidden, calls = model.embed(ids)
        for index, call in enumerate(calls):
            with model.loaded(index):
                hidden = model.run_layer(index, hidden, call)
        with model.loaded(None):
            actual = model.logits(hidden[0])
    _compare(model, expected, actual, "run a layer at a time")


def _probe_ids(model: Any) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (2, _PROBE_LENGTH), generator=generator)


def _probe(model: Any) -> torch.Tensor:
    """Logits with left padding, then from the cache with its rows swapped, then with neither."""
    ids = _probe_ids(model)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    first = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
    swapped = torch.tensor([1, 0])
    first.cache.reorder_cache(swapped)
    second = model(
        input_ids=ids[swapped, -1:], attention_mask=mask[swapped], cache=first.cache, use_cache=True
    )
    plain = model(input_ids=ids[1:], use_cache=False)
    return torch.cat([second.logits[:, 0], first.logits[mask[:, :-1].bool()], plain.logits[0]])


def _compare(model: StreamedModel, expected: torch.Tensor, actual: torch.Tensor, how: str) -> None:
    model_type = model.checkpoint.config.model_type
    if not expected.isfinite().all():
        raise unsupported(model_type, "its logits are not finite, so its weights may be damaged")
    gap = (expected - actual).abs().max().item()
    if not gap <= _RELATIVE_TOLERANCE * expected.abs().max().item():
        raise unsupported(model_type, f"when {how}, its logits change by up to {gap:.2g}")
