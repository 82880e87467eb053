"""A stock model with no weights, into which any part of a checkpoint can be loaded."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from semiopen.formats.errors import SourceError
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.runtime.architecture.quantisation import dequantiser
from semiopen.runtime.architecture.stack import causal_lm_class, find_stack, make_rotary_stateless
from semiopen.runtime.compat.transformers import (
    KeyMap,
    in_loading_order,
    initialize_buffers,
    wider_dtypes,
)

TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
}


def view_as_tensor(spec: TensorSpec, data: memoryview) -> torch.Tensor:
    dtype = TORCH_DTYPES[spec.dtype]
    if not len(data):
        return torch.empty(spec.shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).reshape(spec.shape)


class Skeleton:
    """Parameters sit on the meta device until `load` fills them, so none is ever random."""

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        **model_options: Any,
    ) -> None:
        causal_lm_class(config)  # Refuses any other kind of model, with the reason.
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=False, **model_options
            )
        self.model = model.eval().requires_grad_(False)
        self.stack = find_stack(model)
        make_rotary_stateless(self.stack.owner)
        self.keys = KeyMap(model, dequantiser(config))
        self.device = torch.device(device)
        self.slots: dict[str, torch.Tensor] = dict(model.state_dict())  # Shapes and dtypes.
        self._wider_dtypes = wider_dtypes(model, dtype)
        self._compute_buffers()

    def _compute_buffers(self) -> None:
        """Fill the buffers that no checkpoint holds, such as rotary frequencies."""
        for name, buffer in list(self.model.named_non_persistent_buffers()):
            self._assign(name, torch.empty_like(buffer, device=self.device))
        initialize_buffers(self.model)

    def load(self, sources: Iterable[str], read: Callable[[str], torch.Tensor]) -> set[str]:
        """Load these tensors of a checkpoint, and return the model's names that they filled."""
        filled: set[str] = set()
        converters: dict[str, Any] = {}
        for source in in_loading_order(sources):
            name, pattern = self.keys.rule(source)
            if name is None:
                raise SourceError(f"The model has no place for tensor {source}.")
            if pattern is None:
                filled |= self.put({name: read(source)})
                continue
            if name not in converters:
                converters[name] = self.keys.new_converter(pattern)
            converters[name].add_tensor(name, source, pattern, lambda source=source: read(source))
        for name, converter in converters.items():
            try:
                converted = converter.convert(name, model=self.model, config=self.model.config)
            except (RuntimeError, ValueError, KeyError) as error:
                raise SourceError(
                    f"The checkpoint's parts of {name} do not fit together."
                ) from error
            filled |= self.put(
                {n: t[0] if isinstance(t, list) else t for n, t in converted.items()}
            )
        return filled | self.tie(filled)

    def put(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        for name, tensor in tensors.items():
            slot = self.slots[name]
            if tensor.shape != slot.shape:
                raise SourceError(
                    f"Tensor {name} has shape {list(tensor.shape)}, "
                    f"but config.json implies {list(slot.shape)}."
                )
            wider = (dtype for part, dtype in self._wider_dtypes.items() if re.search(part, name))
            device = tensor.device if tensor.is_meta else self.device
            self._assign(name, tensor.to(device, next(wider, slot.dtype)))
        return set(tensors)

    def tie(self, filled: set[str]) -> set[str]:
        """Give each tied tensor that was not loaded its twin's values."""
        tied = set()
        for pair in self.model.all_tied_weights_keys.items():
            for empty, full in (pair, pair[::-1]):
                if full in filled and empty not in filled:
                    self._assign(empty, self.model.get_parameter_or_buffer(full))
                    tied.add(empty)
        return tied

    def unload(self, names: Iterable[str]) -> None:
        for name in names:
            self._assign(name, self.slots[name])

    def _assign(self, name: str, tensor: torch.Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)
