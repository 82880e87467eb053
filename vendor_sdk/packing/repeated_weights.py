"""Sealed matrices that an open layer repeats, as after a model is merged with itself."""

import math
import warnings
from collections import defaultdict

import numpy as np
import torch

from semiopen.formats.errors import SemiOpenWarning
from semiopen.formats.package.tensor_files import DTYPE_BYTES, TensorSource
from semiopen.runtime.architecture.skeleton import view_as_tensor
from semiopen.vendor_sdk.packing.lineage import layer_words
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel

_SAMPLED_VALUES = 2048
_LEAST_VALUES = 256
# A correlation finds a copy that was since cast, scaled or tuned. Unrelated samples are near 0.
_LEAST_CORRELATION = 0.9


def warn_of_twins(model: StreamedModel, depth: int) -> None:
    sealed: defaultdict[tuple[int, ...], list[tuple[int, torch.Tensor]]] = defaultdict(list)
    pairs = set()
    for layer in range(model.inventory.total_layers):
        for tensor in model.tensors_of([layer]):
            shape = tuple(tensor.spec.shape)
            is_scale = "scale" in tensor.spec.name.rpartition(".")[2]  # A quantiser's.
            if is_scale or len(shape) < 2 or math.prod(shape) < _LEAST_VALUES:
                continue
            if layer < depth:
                sealed[shape].append((layer, _sample(tensor)))
            elif shape in sealed:
                layers, samples = zip(*sealed[shape], strict=True)
                is_twin = (torch.stack(samples) @ _sample(tensor)).abs() > _LEAST_CORRELATION
                pairs |= {(layers[index], layer) for index in is_twin.nonzero().flatten().tolist()}
    if pairs:
        inside, outside = (sorted(set(side)) for side in zip(*pairs, strict=True))
        warnings.warn(
            f"The weights of sealed {layer_words(inside)} recur in open {layer_words(outside)}, "
            "so this package gives them away. Seal those too, or use a model without repeats.",
            SemiOpenWarning,
            stacklevel=3,
        )


def _sample(tensor: TensorSource) -> torch.Tensor:
    """Values from the middle, centred and of length 1. All zero if they are constant."""
    total, width = math.prod(tensor.spec.shape), DTYPE_BYTES[tensor.spec.dtype]
    count = min(total, _SAMPLED_VALUES)
    data = np.empty(count * width, np.uint8).data
    tensor.read(data, (total - count) // 2 * width)
    values = view_as_tensor(tensor.spec.model_copy(update={"shape": [count]}), data).double()
    # Mamba's decay rates start with one row repeated throughout every layer, which is no secret.
    if (row := tensor.spec.shape[-1]) <= count // 4:
        values = values[row:] - values[:-row]
    return torch.nn.functional.normalize(values - values.mean(), dim=0, eps=1e-6).float()
