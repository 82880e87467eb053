"""What semiopen needs of torch beyond its public interface."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import register_pytree_node, tree_flatten, tree_leaves, tree_unflatten

__all__ = [
    "as_plain_tensors",
    "inside_fsdp",
    "is_being_traced",
    "is_flattened_by_fsdp",
    "offset_in_checkpoint",
    "register_pytree_node",
    "shapes_only",
    "tree_flatten",
    "tree_leaves",
    "tree_unflatten",
]


def shapes_only() -> FakeTensorMode:
    """Within this, operations on any tensors work out their results' shapes and no values."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def offset_in_checkpoint(tensor: torch.Tensor) -> int | None:
    """Where a tensor's storage starts in the file from which it was loaded to the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def inside_fsdp(module: nn.Module) -> nn.Module:
    return getattr(module, "_fsdp_wrapped_module", module)


def is_flattened_by_fsdp(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_fsdp_flattened", False)


def is_being_traced() -> bool:
    """Into a graph that will run without this code. torch.compile is not that."""
    jit: Any = torch.jit
    return bool(jit.is_tracing() or torch.compiler.is_exporting() or get_proxy_mode())


def as_plain_tensors() -> AbstractContextManager[None]:
    """Within this, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()
