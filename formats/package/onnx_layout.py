"""The ONNX graph in a sealed shard, and what an engine must know to feed it."""

from typing import Annotated

from pydantic import Field

from semiopen.formats.documents import Count, Document, since
from semiopen.formats.package.shard import RESERVED_PREFIX

GRAPH_ENTRY = RESERVED_PREFIX + "onnx.graph"
LAYOUT_ENTRY = RESERVED_PREFIX + "onnx.layout"


def mask_input(window: int | None, is_chunked: bool) -> str:
    return f"visible_{'chunk_' * is_chunked}{window or 'all'}"


class GraphLayout(Document):
    FORMAT = "semiopen.graph"
    VERSION = 2

    vocabulary: Count
    width: Count
    heads: Count
    widest: Count  # The most values that a token has in any product, for estimates of memory.
    windows: list[Count | None]  # Of each layer with sliding attention; None for full attention.
    # For each attending layer's keys and then its values: the number of heads, and their width.
    cache_shapes: list[Annotated[list[Count], Field(min_length=2, max_length=2)]]
    weights: list[str]  # The shard's entries that the graph uses, by the same names.
    chunks: list[Count] = since(2, [])  # Their length, in each layer with chunked attention.
    state_shapes: list[list[Count]] = since(2, [])  # Of one row of each recurrent state.
    counts_past: bool = since(2, False)  # Whether even padding in the cache changes the result.

    def _version_of_values(self) -> int:
        return 1 if self.cache_shapes else 2  # Version 1 takes the past's length from its keys.

    @property
    def mask_inputs(self) -> dict[str, tuple[int | None, bool]]:
        """By each mask's name: its window, and whether that is a chunk."""
        spans = [(w, False) for w in self.windows] + [(chunk, True) for chunk in self.chunks]
        return {mask_input(*span): span for span in spans}

    @property
    def past_inputs(self) -> list[str]:
        return [f"past_{index}" for index in range(len(self.cache_shapes))]

    @property
    def state_inputs(self) -> list[str]:
        return [f"state_{index}" for index in range(len(self.state_shapes))]
