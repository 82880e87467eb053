"""A padded batch of keys or values that is never built, if all that reads it is attention.

Building it would copy every past in every step, and attention would then read the padding too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch.nn.functional import scaled_dot_product_attention

from semiopen.runtime.compat.torch import as_plain_tensors

_ALL = slice(None)
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(torch.Tensor.size, torch.Tensor.dim),
}


class Part(NamedTuple):
    rows: slice
    columns: slice
    tensor: torch.Tensor  # [rows, heads, columns, width]


class PaddedRows(torch.Tensor):
    """[batch, heads, columns, width]. Outside its parts it is `filler`.

    It may have several times its parts' heads, each of which is then repeated.
    """

    parts: list[Part]
    filler: float

    @classmethod
    def of(cls, parts: list[Part], filler: float, shape: tuple[int, ...]) -> Self:
        padded = parts[0].tensor.new_zeros(()).expand(shape).as_subclass(cls)
        padded.parts, padded.filler = parts, filler
        return padded

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            if func in _METADATA:
                return func(*args, **kwargs)
            if func is torch.Tensor.__getitem__ and _begins_to_repeat_heads(args[1]):
                return _Repeating(args[0].parts, args[0].filler)
            if func is scaled_dot_product_attention and _can_go_by_rows(args, kwargs):
                query, keys, values = args
                return _attend_by_rows(
                    query, keys, values, kwargs.get("attn_mask"), kwargs.get("scale")
                )
            return func(*_built(args), **{name: _built(each) for name, each in kwargs.items()})


class _Repeating(NamedTuple):
    """Follows the stock `repeat_kv`, which adds an axis, expands it and folds it into the heads."""

    parts: list[Part]
    filler: float

    def expand(self, *shape: int) -> Self:
        return self

    def reshape(self, *shape: int) -> PaddedRows:
        return PaddedRows.of(self.parts, self.filler, shape)


def _begins_to_repeat_heads(index: Any) -> bool:
    return isinstance(index, tuple) and index == (_ALL, _ALL, None, _ALL, _ALL)


def _built(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_built, value))
    if not isinstance(value, PaddedRows):
        return value
    padded = value.new_full(value.shape, value.filler)
    for rows, columns, tensor in value.parts:
        padded.unflatten(1, (tensor.shape[1], -1))[rows, :, :, columns] = tensor[:, :, None]
    return padded


def _can_go_by_rows(args: Any, kwargs: dict[str, Any]) -> bool:
    is_padded = [isinstance(each, PaddedRows) for each in args]
    return is_padded == [False, True, True] and not kwargs.get("is_causal")


def _attend_by_rows(
    query: torch.Tensor, keys: Any, values: Any, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    batch, heads, length, width = query.shape
    kept = keys.parts[0].tensor.shape[1]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
        mask = mask.expand(batch, -1, length, -1)
    # The queries that share a head's keys go as one longer query, which reads those keys once.
    # That takes a mask for every head, so for many tokens it is smaller to repeat the keys.
    if length <= width:
        query = query.reshape(batch, kept, -1, width)
        if mask is not None:
            mask = mask.expand(-1, heads, -1, -1).reshape(*query.shape[:3], -1)
    outputs, repeats = [], query.shape[1] // kept
    for (rows, columns, own_keys), value in zip(keys.parts, values.parts, strict=True):
        own_values, seen = value.tensor, None if mask is None else mask[rows, :, :, columns]
        if repeats > 1:
            own_keys, own_values = (t.repeat_interleave(repeats, 1) for t in (own_keys, own_values))
        outputs.append(
            scaled_dot_product_attention(query[rows], own_keys, own_values, seen, scale=scale)
        )
    return torch.cat(outputs).reshape(batch, heads, length, -1)
