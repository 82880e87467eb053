"""Building vLLM's model as if the sealed layers were an earlier stage of a pipeline."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from vllm.distributed import get_pp_group, utils
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.models.transformers import base as transformers_backend
from vllm.model_executor.models.utils import PPMissingLayer

from semiopen.formats.package.shard import RESERVED_PREFIX
from semiopen.runtime.vllm_plugin.inlet import Inlet, cannot_serve, is_state
from semiopen.runtime.vllm_plugin.stored import StoredModel

_LOAD_FORMAT = "semiopen"


@contextlib.contextmanager
def loading_open_layers(vllm_config: Any, stored: StoredModel) -> Iterator[list[Inlet]]:
    """Load the model in the block. On a pipeline's first stage, the list then holds its inlet."""
    inlets: list[Inlet] = []
    depth, target = stored.manifest.sealed_layers, vllm_config.model_config

    class Loader(DefaultModelLoader):
        """A draft model for speculation comes this way too, and is built whole."""

        def __init__(self, load_config: Any) -> None:
            super().__init__(copy.copy(load_config))
            self.load_config.load_format = "auto"

        def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            with _leaving_out(depth) if model_config is target else contextlib.nullcontext():
                return super().create_model(vllm_config, model_config, prefix)

        def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            model = super().load_model(vllm_config, model_config, prefix)
            if model_config is target and get_pp_group().is_first_rank:
                layers = _stack(model, stored.manifest.total_layers)
                if "residual" in inspect.signature(layers[depth].forward).parameters:
                    for index in range(depth):
                        layers[index] = _WithNoResidual()
                inlets.append(Inlet(model, layers[depth], vllm_config))
            return model

        def _prepare_weights(self, path: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            folder, files, *rest = super()._prepare_weights(path, *args, **kwargs)
            if path == target.model:
                files = [str(Path(path, name)) for name in stored.open_files()]
            return folder, files, *rest

        def get_all_weights(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
            weights = super().get_all_weights(*args, **kwargs)
            return (each for each in weights if not each[0].startswith(RESERVED_PREFIX))

    register_model_loader(_LOAD_FORMAT)(Loader)
    vllm_config.load_config.load_format = _LOAD_FORMAT
    yield inlets


class _WithNoResidual(PPMissingLayer):
    """For the models that call every layer of their list, and unpack what it returns."""

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
        return next(filter(is_state, (*args, *kwargs.values()))), None


@contextlib.contextmanager
def _leaving_out(depth: int) -> Iterator[None]:
    """The bottom layers become placeholders, with no weights and no cache."""
    stock_range, stock_split = utils.get_pp_indices, transformers_backend.Base.pipeline_parallel

    def open_range(*args: Any, **kwargs: Any) -> tuple[int, int]:
        start, end = stock_range(*args, **kwargs)
        return max(start, depth), end

    def split(backend: Any) -> None:  # By itself, it drops layers only in a real pipeline.
        stock_split(backend)
        total = backend.text_config.num_hidden_layers
        for layers in _lists_of(backend.model, total)[:1]:
            for index in range(depth):
                layers[index] = PPMissingLayer()

    with (
        mock.patch.object(utils, "get_pp_indices", open_range),
        mock.patch.object(transformers_backend, "get_pp_indices", open_range),
        mock.patch.object(transformers_backend.Base, "pipeline_parallel", split),
    ):
        yield


def _lists_of(model: nn.Module, length: int) -> list[nn.ModuleList]:
    return [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == length]


def _stack(model: nn.Module, length: int) -> nn.ModuleList:
    """A model may list the same layers again, for another way through them."""
    for layers in _lists_of(model, length):
        if isinstance(layers[0], PPMissingLayer):
            return layers
    raise cannot_serve(model, "it cannot be built without its bottom layers")
