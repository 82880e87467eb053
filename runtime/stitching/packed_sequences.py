"""Keeping documents apart in the sealed layers exactly where flash attention does in open ones.

The enclave's attention has other rules for that, so each document is sent as a call of its own.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from semiopen.formats.errors import SealedError
from semiopen.formats.wire.frames import Tokens

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def document_bounds(tokens: Tokens, layer_options: Mapping[str, Any]) -> list[int] | None:
    """Offsets into the rows laid end to end, from 0 to their size. None if each row is whole."""
    batch, length = tokens.ids.shape
    if tokens.attended is not None and not tokens.attended.all():
        return None  # With any padding, flash attention goes by the mask alone.
    positions = layer_options.get("position_ids")
    if all(layer_options.get(name) is not None for name in _BOUNDS):
        bounds: list[int] = layer_options["cu_seq_lens_q"].tolist()
    elif batch == 1 and tokens.is_restarting and positions is not None:
        bounds = [*(positions.flatten() == positions.min()).nonzero().flatten().tolist(), length]
    else:
        return None
    if bounds != sorted(bounds) or bounds[:1] + bounds[-1:] != [0, batch * length]:
        raise SealedError("The bounds of the packed sequences do not cover the tokens in order.")
    bounds = list(dict.fromkeys(bounds))
    return None if bounds == list(range(0, batch * length + 1, length)) else bounds


def refuse_bounds(tokens: Tokens, inputs: Mapping[str, Any], uses_flash: bool, kind: str) -> None:
    """For sealed layers with other state than keys and values.

    Whether the stock ones heed the bounds of documents depends on the kernels that are installed.
    """
    has_bounds = any(inputs.get(name) is not None for name in ("seq_idx", *_BOUNDS))
    if has_bounds or (uses_flash and document_bounds(tokens, inputs)):
        raise SealedError(
            f"The bounds of packed sequences cannot reach sealed layers of kind {kind}.",
            "Pad each sequence to a row of its own: train without packing or padding_free.",
        )


def run_documents(
    run: Callable[[Tokens], bytearray], tokens: Tokens, bounds: list[int], scales_by_length: bool
) -> bytearray:
    """The outputs of `run` on each document, laid out as one call's would be."""
    batch, length = tokens.ids.shape
    ids, positions = tokens.ids.ravel(), tokens.positions
    if positions is None:
        positions = np.tile(np.arange(length, dtype=np.int32), batch)
    positions, output = positions.ravel(), bytearray()
    # Such rotary scaling goes by a call's last position, which one token of padding supplies.
    padding = np.full(int(scales_by_length), positions.max(), np.int32)
    for start, end in itertools.pairwise(bounds):
        count = end - start
        own = Tokens(
            np.append(ids[start:end], 0 * padding)[None],
            np.append(positions[start:end], padding)[None],
            np.arange(count + len(padding))[None] < count,
        )
        states = run(own)
        output += states[: len(states) // own.ids.size * count]
    return output
