"""Hooks on modules whose work the enclave does, which can neither steer it nor see inside it.

A hook may still watch what is open. One that changes a value which the enclave would ignore, or
reads one that only the enclave has, raises instead of giving a wrong answer.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from semiopen.formats.errors import SealedError
from semiopen.runtime.compat.torch import tree_flatten, tree_leaves, tree_unflatten

# These only move tensors about, look for overflows, or collect states that the model then hides.
_FRAMEWORKS = (
    "torch.distributed.",
    "deepspeed.",
    "transformers.utils.output_capturing",
    "transformers.debug_utils",
)
_HARMLESS_USES = {
    "__get__",
    "__len__",
    "size",
    "dim",
    "numel",
    "nelement",
    "element_size",
    "detach",
}


class _InnerStates(torch.Tensor):
    """What a hook is shown in place of states inside the seal: a shape, and no values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) not in _HARMLESS_USES:
            raise SealedError(
                "The states between sealed layers stay inside the enclave.",
                "Hook the last sealed layer's output, or an open layer.",
            )
        stock: Any = super()
        return stock.__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sealed states of shape {list(self.shape)}>"


@dataclass(frozen=True)
class Rules:
    """For one module. A hook may never change its inputs."""

    name: str
    shows_input: bool = True
    shows_output: bool = True
    takes_other_output: bool = False


def guard_hooks(module: nn.Module, rules: Rules) -> None:
    for method, is_before in (
        ("register_forward_pre_hook", True),
        ("register_forward_hook", False),
    ):
        intercept(module, method, functools.partial(_register_checked, rules, is_before))


def intercept(module: nn.Module, method: str, handler: Callable[..., Any]) -> None:
    """Send calls of one module's method to `handler(module, the class's method, ...)`."""
    vars(module)[method] = _Intercepted(module, method, handler)


class _Intercepted:
    def __init__(self, module: nn.Module, method: str, handler: Callable[..., Any]) -> None:
        # Weakly, or a model and its enclave would live on until the next collection of cycles.
        self._module, self._method, self._handler = weakref.ref(module), method, handler

    def __call__(self, *args: Any, **options: Any) -> Any:
        module = self._module()
        return self._handler(module, getattr(type(module), self._method), *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Intercepted, (self._module(), self._method, self._handler)


def _register_checked(
    rules: Rules, is_before: bool, module: nn.Module, register: Any, hook: Any, **options: Any
) -> Any:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if not origin.startswith(_FRAMEWORKS):
        hook = _CheckedHook(hook, rules, is_before)
    return register(module, hook, **options)


@dataclass(frozen=True)
class _CheckedHook:
    hook: Callable[..., Any]
    rules: Rules
    is_before: bool

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, *given: Any) -> Any:
        """`given` is the arguments, perhaps the keywords, and after a call its output."""
        rules = self.rules
        inputs, outputs = (given, ()) if self.is_before else (given[:-1], given[-1:])
        inputs = inputs if rules.shows_input else _with_first_hidden(inputs)
        outputs = outputs if rules.shows_output else _with_first_hidden(outputs)
        if outputs and rules.takes_other_output:
            return self.hook(module, *inputs, *outputs)
        watched = outputs or inputs
        before = [
            leaf.detach().clone() if _has_values(leaf) else leaf for leaf in tree_leaves(watched)
        ]
        result = self.hook(module, *inputs, *outputs)
        after = tree_leaves(watched if result is None else result)
        if len(before) != len(after) or not all(map(_are_same, before, after)):
            raise SealedError(
                f"A hook changed the {'output' if outputs else 'input'} of {rules.name}, "
                "which would not reach the sealed layers.",
                "Change the last sealed layer's output, or an open layer's.",
            )
        return None


def same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and (
        one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    )


def _with_first_hidden(values: Any) -> Any:
    """A layer's first tensor, in or out, is its hidden states."""
    leaves, structure = tree_flatten(values)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaves[index] = leaf.new_full((), torch.nan).expand_as(leaf).as_subclass(_InnerStates)
            break
    return tree_unflatten(leaves, structure)


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, _InnerStates)


def _are_same(before: Any, after: Any) -> bool:
    return (
        same_values(before, after)
        if _has_values(before) and _has_values(after)
        else before is after
    )
