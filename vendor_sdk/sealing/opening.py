"""Opening a source for work that is of use only if it can then be sealed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from semiopen.vendor_sdk.sealing.bottom_layers import check_sealable
from semiopen.vendor_sdk.sealing.depths import require_sealable
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint, SourceModel
from semiopen.vendor_sdk.streaming.streamed_model import build_skeleton


@contextmanager
def open_if_sealable(model: SourceModel) -> Iterator[Checkpoint]:
    """Fetch and open a model, refusing as early as can be one that `pack` would refuse."""
    build_skeleton(model.config, torch.float32, "cpu")
    require_sealable(model.config, 1)
    model.require_room()
    with model.open() as checkpoint:
        check_sealable(checkpoint)
        yield checkpoint
