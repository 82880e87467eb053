"""A stock model with no weights, into which any part of a checkpoint can be loaded."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from semiopen.formats.errors import SourceError
from semiopen.formats.tensor_files import TensorSpec
from semiopen.runtime.enclave.torch_engine.anatomy import (
    causal_lm_class,
    find_stack,
    make_rotary_stateless,
)

TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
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


class KeyMap:
    """transformers' own rules for turning names in a checkpoint into names in a model."""

    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._known = dict.fromkeys(model.state_dict(), True)

    def target(self, source: str) -> str | None:
        return self.rule(source)[0]

    def rule(self, source: str) -> tuple[str | None, str | None]:
        """The model's name for `source`, if any, and the pattern of the converter it needs."""
        name, pattern = rename_source_key(
            source, self._renamings, self._converters, self._prefix, self._known
        )
        if name in self._known:
            return name, pattern
        return source if source in self._known else None, None

    def new_converter(self, pattern: str) -> Any:
        return copy.deepcopy(next(c for c in self._converters if pattern in c.source_patterns))


class Skeleton:
    """Parameters sit on the meta device until `load` fills them, so none is ever random."""

    def __init__(
        self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        with torch.device("meta"):
            model = causal_lm_class(config)._from_config(copy.deepcopy(config), dtype=dtype)
        self.model = model.eval().requires_grad_(False)
        self.stack = find_stack(model)
        make_rotary_stateless(self.stack.owner)
        self.keys = KeyMap(model)
        self.device = torch.device(device)
        self.slots: dict[str, torch.Tensor] = dict(model.state_dict())  # Shapes and dtypes.
        self._wider_dtypes: dict[str, torch.dtype] = model._get_dtype_plan(dtype)
        self._compute_buffers()

    def _compute_buffers(self) -> None:
        """Fill the buffers that no checkpoint holds, such as rotary frequencies."""
        for name, buffer in list(self.model.named_non_persistent_buffers()):
            self._assign(name, torch.empty_like(buffer, device=self.device))
        for parameter in self.model.parameters():
            parameter._is_hf_initialized = True
        self.model.initialize_weights()

    def load(self, sources: Iterable[str], read: Callable[[str], torch.Tensor]) -> set[str]:
        """Load these tensors of a checkpoint, and return the model's names that they filled."""
        filled: set[str] = set()
        converters: dict[str, Any] = {}
        for source in sorted(sources, key=dot_natural_key):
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
        if attribute in module._parameters:
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)
