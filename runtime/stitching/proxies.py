"""Weightless modules that take the sealed layers' places in a stock model."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from semiopen.formats.errors import SealedError
from semiopen.runtime.architecture.stack import Stack
from semiopen.runtime.compat.transformers import INITIALIZING_METHOD, never_initialize
from semiopen.runtime.guards.hooks import Rules, guard_hooks, intercept

Run = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]
"""Gives the output of a call to the sealed layer with this index."""


class _NoSuchPart(SealedError, AttributeError):
    """An AttributeError too, so that `hasattr` says no."""


class SealedLayer(nn.Module):
    def __init__(self, stock: nn.Module, index: int, depth: int, run: Run) -> None:
        nn.Module.__init__(self)  # Not the stock layer's, which would make weights.
        never_initialize(self)
        self.index = index
        self._run = run
        self._parts = [name for name, _ in stock.named_children()]
        # Some owners read plain settings off each layer, such as its kind of attention.
        for name, value in vars(stock).items():
            if isinstance(value, str | int | float) and not hasattr(self, name):
                setattr(self, name, value)
        self._is_last = is_last = index == depth - 1
        guard_hooks(self, Rules(f"sealed layer {index}", index == 0, is_last, is_last))

    @property
    def gradient_checkpointing(self) -> bool:
        return False  # Recomputing would call the enclave twice, for no gradient.

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, _: bool) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.index, args, kwargs)

    def register_full_backward_pre_hook(self, *args: Any, **options: Any) -> Any:
        if not self._is_last:
            self.register_full_backward_hook()
        return super().register_full_backward_pre_hook(*args, **options)

    def register_full_backward_hook(self, *args: Any, **options: Any) -> NoReturn:
        raise SealedError(
            "No gradient passes through the sealed layers.",
            "Use register_full_backward_pre_hook on the last of them, or hook an open layer.",
        )

    register_backward_hook = register_full_backward_hook

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_parts", ()):
            raise _NoSuchPart(f"Layer {self.index} is sealed, so its {name} is in the enclave.")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_parts", ()):
            raise SealedError(f"Layer {self.index} is sealed, so its {name} cannot be replaced.")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"index={self.index}"


def holds_proxy(module: nn.Module) -> bool:
    return any(isinstance(part, SealedLayer) for part in module.modules())


def put_proxies(stack: Stack, depth: int, run: Run) -> None:
    """The layers that they replace must hold no weights yet."""
    replaced = list(stack.layers[:depth])
    for index, stock in enumerate(replaced):
        layer_class: type = type(stock)
        stack.layers[index] = _proxy_class(layer_class)(stock, index, depth, run)
    if hasattr(stack.owner, INITIALIZING_METHOD):
        showing = functools.partial(_initialize_owner, stack.path.rpartition(".")[2], replaced)
        intercept(stack.owner, INITIALIZING_METHOD, showing)


def _initialize_owner(
    name: str, replaced: list[nn.Module], owner: Any, initialize: Any, module: Any, *args: Any
) -> None:
    """Some owners fill in a buffer of each layer, so for that moment they see the empty ones."""
    if module is not owner:
        initialize(owner, module, *args)
        return
    layers = getattr(owner, name)
    setattr(owner, name, nn.ModuleList([*replaced, *layers[len(replaced) :]]))
    try:
        initialize(owner, module, *args)
    finally:
        setattr(owner, name, layers)


@functools.cache
def _proxy_class(layer_class: type) -> type[SealedLayer]:
    # transformers finds the layers whose outputs make up hidden_states by their class.
    return type(SealedLayer.__name__, (SealedLayer, layer_class), {})
