"""The processes of a run under `accelerate launch` or torchrun, or the only one."""

import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from semiopen.formats.errors import SemiOpenError
from semiopen.runtime.architecture.devices import pick_device


class Ranks:
    def __init__(self, device: str | None, *, alone: bool = False) -> None:
        """With `alone`, this process works by itself even under a launcher."""
        self.index, self.count, self.device = 0, 1, pick_device(device)
        if not alone and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            try:
                from accelerate import PartialState  # type: ignore[import-untyped, unused-ignore]
            except ImportError:
                raise SemiOpenError(
                    "Several processes need accelerate.", "Run `pip install accelerate`."
                ) from None
            state = PartialState(cpu=self.device.type == "cpu")
            self.index, self.count = state.process_index, state.num_processes
            self.device = torch.device("cpu") if self.device.type == "cpu" else state.device
        # As `accelerate launch --use_fsdp` sets it.
        wants_shards = os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true")
        self.shards = self.count > 1 and wants_shards

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def wait(self) -> None:
        if self.count > 1:
            self.mean([0.0])

    def mean(self, values: list[float]) -> list[float]:
        if self.count == 1:
            return values
        total = self.total(torch.tensor(values, dtype=torch.float64))
        means: list[float] = (total / self.count).tolist()
        return means

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return tensor
        summed = tensor.to(self.device, copy=True).contiguous()
        dist.all_reduce(summed)
        return summed.to(tensor.device)

    def agree_on(self, data: bytes) -> bool:
        """Whether all ranks hold the same `data`. Each gets the same answer."""
        digest = torch.tensor(list(hashlib.sha256(data).digest()))
        return self.mean([float(not digest.equal(self.as_on_main(digest)))]) == [0]

    def as_on_main(self, tensor: torch.Tensor) -> torch.Tensor:
        """So that all ranks decide alike, though their devices may round differently."""
        if self.count == 1:
            return tensor
        shared = tensor.to(self.device, copy=True).contiguous()
        dist.broadcast(shared, 0)
        return shared.to(tensor.device)

    def spread(self, lesson: nn.Module, model: Any, layers: nn.ModuleList) -> nn.Module:
        """`lesson`, which calls `model`, with its gradients averaged over the ranks."""
        if self.shards:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self.device.type, (self.count,))
            for module in (*layers, model):
                fully_shard(module, mesh=mesh)
        elif self.count > 1:
            return nn.parallel.DistributedDataParallel(
                lesson, init_sync=False, broadcast_buffers=False, find_unused_parameters=True
            )
        return lesson


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.detach().cpu().contiguous()


def placed_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if isinstance(like, DTensor):
        return distribute_tensor(tensor, like.device_mesh, like.placements)
    return tensor.to(like.device)
