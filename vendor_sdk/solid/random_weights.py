"""SOLID's re-initialisation: Xavier uniform matrices, zero biases and reset norms."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.compat.transformers import initialize_module
from semiopen.vendor_sdk.streaming.inventory import Part
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel


@contextmanager
def randomised(model: StreamedModel, part: Part, seed: int) -> Iterator[None]:
    """Fill a part with its draw for `seed`.

    A draw depends only on the seed and the tensor's name. So the prefixes are nested, nothing
    needs keeping, and every device gets the same weights.
    """
    skeleton = model.skeleton
    parameters = dict(skeleton.model.named_parameters(remove_duplicate=False))
    buffers = [
        s for s in model.inventory.sources[part] if skeleton.keys.target(s) not in parameters
    ]
    filled = skeleton.load(buffers, model.checkpoint.read)
    for name, slot in parameters.items():
        if (
            skeleton.stack.layer_of(name) == part
            and name not in skeleton.model.all_tied_weights_keys
        ):
            filled |= skeleton.put({name: draw(name, slot.shape, seed)})
    filled |= skeleton.tie(filled)
    reset_norms(skeleton, filled)
    try:
        yield
    finally:
        skeleton.unload(filled)


def reset_norms(skeleton: Skeleton, names: set[str]) -> None:
    for path in {name.rpartition(".")[0] for name in names}:
        module = skeleton.model.get_submodule(path)
        if "Norm" in type(module).__name__:
            # The family knows its own identity: Gemma's norms scale by 1 + weight.
            initialize_module(skeleton.model, module)


def draw(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    if name.endswith("bias"):
        return torch.zeros(shape)
    if len(shape) < 2:
        return torch.ones(shape)
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:4], "big"))
    # The last two axes, since fused experts are a stack of matrices.
    bound = math.sqrt(6 / (shape[-1] + shape[-2]))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
