"""Opening a source for work that is of use only if it can then be sealed."""

from collections.abc import Iterator
from contextlib import contextmanager

from semiopen.vendor_sdk.sealing.bottom_layers import check_sealable
from semiopen.vendor_sdk.sealing.depths import require_sealable
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint, SourceModel


@contextmanager
def open_if_sealable(model: SourceModel) -> Iterator[Checkpoint]:
    """Fetch and open a model, refusing as early as can be one that `pack` would refuse."""
    require_sealable(model.config)
    model.require_room()
    with model.open() as checkpoint:
        check_sealable(checkpoint)
        yield checkpoint
