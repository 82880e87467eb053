"""A model's `hidden_states`, with None for each one that stays inside the seal."""

from collections.abc import Iterable
from typing import Any, Self

from semiopen.formats.errors import SealedError
from semiopen.runtime.compat.torch import register_pytree_node


class _WithGaps(tuple[Any, ...]):
    """Trainer gathers outputs by rebuilding each tuple, by its type, from a generator that
    accepts only tensors. So this is where its failure on a gap can be explained.
    """

    def __new__(cls, items: Iterable[Any]) -> Self:
        try:
            return super().__new__(cls, items)
        except TypeError as error:
            if "NoneType" not in str(error):
                raise
            raise SealedError(
                "hidden_states cannot be used whole: those between sealed layers are None.",
                "With Trainer, turn output_hidden_states off, or list it in ignore_keys.",
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


# So that FSDP and torch.compile look inside it, as they do in a plain tuple.
register_pytree_node(
    _WithGaps, lambda items: (list(items), None), lambda items, _: _WithGaps(items)
)


def without_inner_states(states: tuple[Any, ...], depth: int, first_output: Any) -> tuple[Any, ...]:
    """Entry 0 is the open embedding's output, but in Mamba it is layer 0's `first_output`."""
    start = 0 if states[0] is first_output and first_output is not None else 1
    if depth == 1:
        return states
    return _WithGaps((*states[:start], *[None] * (depth - 1), *states[start + depth - 1 :]))
