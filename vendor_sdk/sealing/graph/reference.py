"""The torch engine that a graph is held to, made to widen each expert only while it uses it.

One layer of a mixture can be most of a shard, and would not fit the memory of `pack` in fp32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES, Skeleton
from semiopen.vendor_sdk.compat.transformers import run_experts_by
from semiopen.vendor_sdk.sealing.streamed_engine import StreamedEngine

_NARROW = (torch.bfloat16, torch.float16)


class ReferenceEngine(StreamedEngine):
    def __init__(self, entries: Sequence[TensorSource], depth: int) -> None:
        super().__init__(entries, depth)
        self._stored_dtypes = {each.spec.name: TORCH_DTYPES[each.spec.dtype] for each in entries}

    def _load(self, skeleton: Skeleton) -> set[str]:
        run_experts_by(skeleton.model, "eager")
        dtypes: dict[str, set[torch.dtype]] = {}
        for entry, dtype in self._stored_dtypes.items():
            dtypes.setdefault(skeleton.keys.target(entry) or entry, set()).add(dtype)
        for path, module in skeleton.model.named_modules():
            if not hasattr(module, "num_experts"):
                continue
            for name, stack in module.named_parameters(path, recurse=False):
                stored = functools.reduce(torch.promote_types, dtypes.get(name, {stack.dtype}))
                if stack.ndim == 3 and stored in _NARROW:
                    skeleton.slots[name] = skeleton.slots[name].to(stored)
                    module.forward = functools.partial(_widening, type(module).forward, module)
        return super()._load(skeleton)


def _widening(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Widening():
        return forward(*args, **kwargs)


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.bmm and args[1].dtype in _NARROW:
            return torch.stack([rows @ matrix.float() for rows, matrix in zip(*args, strict=True)])
        result = func(*args, **kwargs or {})
        is_expert = func is torch.Tensor.__getitem__ and result.dtype in _NARROW
        return result.float() if is_expert else result
