"""The ONNX graph in a sealed shard, and what an engine must know to feed it."""

from typing import Annotated

from pydantic import Field

from semiopen.formats.documents import Count, Document
from semiopen.formats.package.shard import RESERVED_PREFIX

GRAPH_ENTRY = RESERVED_PREFIX + "onnx.graph"
LAYOUT_ENTRY = RESERVED_PREFIX + "onnx.layout"


class GraphLayout(Document):
    FORMAT = "semiopen.graph"

    vocabulary: Count
    width: Count
    heads: Count
    widest: Count  # The longest side of any sealed matrix, from which memory is estimated.
    windows: list[Count | None]  # Of each layer; None for full attention.
    # For each layer's keys and then its values: the number of heads, and each one's width.
    cache_shapes: list[Annotated[list[Count], Field(min_length=2, max_length=2)]]
    weights: list[str]  # The shard's entries that the graph uses, by the same names.

    @property
    def mask_inputs(self) -> dict[int | None, str]:
        return {window: f"visible_{window or 'all'}" for window in self.windows}

    @property
    def past_inputs(self) -> list[str]:
        return [f"past_{index}" for index in range(len(self.cache_shapes))]
