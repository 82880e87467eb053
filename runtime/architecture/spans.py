"""Running only some of a model's layers, within the stock forward pass, which builds every mask."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch

from semiopen.formats.errors import FormatError
from semiopen.runtime.architecture.layer_output import expects_tuple
from semiopen.runtime.architecture.stack import BoundaryReached, Stack, layer_input


@contextmanager
def intercepting(
    stack: Stack, indexes: Collection[int], handler: Callable[..., Any]
) -> Iterator[None]:
    """Send each call of these layers to `handler(index, their forward, *args, **kwargs)`."""
    earlier = {index: vars(stack.layers[index]).get("forward") for index in indexes}
    for index in indexes:
        layer = stack.layers[index]
        layer.forward = functools.partial(handler, index, layer.forward)
    try:
        yield
    finally:
        for index, forward in earlier.items():
            del stack.layers[index].forward
            if forward:
                stack.layers[index].forward = forward


def as_output(stack: Stack, hidden: torch.Tensor) -> Any:
    owner: Any = stack.owner
    return (hidden, None) if expects_tuple(owner.config) else hidden


def skipping(
    stack: Stack, indexes: Collection[int], output: torch.Tensor | None = None
) -> AbstractContextManager[None]:
    """Have these layers pass their input on, or give `output` if there is one."""

    def skip(index: int, _: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = layer_input(args, kwargs) if output is None else output
        return as_output(stack, hidden)

    return intercepting(stack, indexes, skip)


def stop_above(stack: Stack, depth: int) -> None:
    """Have every pass end once `depth` layers have run. `run_to_stop` makes such a pass."""

    def stop(_: Any, __: Any, output: Any) -> NoReturn:
        raise BoundaryReached(output[0] if isinstance(output, tuple | list) else output)

    stack.layers[depth - 1].register_forward_hook(stop)


def run_to_stop(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Return the hidden states [batch, length, width] at which the pass ended."""
    try:
        forward(*args, **kwargs)
    except BoundaryReached as boundary:
        return boundary.hidden
    raise FormatError("The model never reached its last sealed layer.")
