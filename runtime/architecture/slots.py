"""What each layer keeps in a cache, by transformers' own table from layer kind to cache class."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from semiopen.runtime.architecture.stack import unsupported
from semiopen.runtime.compat.transformers import (
    is_recurrent_slot,
    is_unused_slot,
    layer_kinds,
    slot_class,
)


@dataclass(frozen=True)
class Slot:
    """One layer's place in a cache."""

    kind: str
    options: dict[str, Any]
    stock_class: type

    @property
    def window(self) -> int | None:
        """The size of its sliding window or its chunks, if it has either."""
        return self.options.get("sliding_window")

    @property
    def has_keys(self) -> bool:
        return issubclass(self.stock_class, DynamicLayer)

    @property
    def mask(self) -> str | None:
        """The name of its attention's mask, among those that a model makes for each kind."""
        if not self.has_keys:
            return None
        if self.is_recurrent:
            return "sliding_attention" if self.window else "full_attention"
        return self.kind

    @property
    def is_chunked(self) -> bool:
        return self.kind == "chunked_attention"

    @property
    def states(self) -> int:
        """How many convolutions or recurrences it may carry from token to token."""
        return int(self.options["number_of_states"]) if self.is_recurrent else 0

    @property
    def is_recurrent(self) -> bool:
        """Whether it holds the state of a convolution or a recurrence, whose size is fixed."""
        return is_recurrent_slot(self.stock_class)

    @property
    def is_croppable(self) -> bool:
        """Whether its first tokens alone are the state that those tokens left."""
        is_plain = self.stock_class in (DynamicLayer, DynamicSlidingWindowLayer)
        return is_plain or is_unused_slot(self.stock_class)

    @property
    def is_ordinary(self) -> bool:
        """Whether it holds at most keys, values and recurrent states. An indexer's holds more."""
        return self.is_croppable or self.is_recurrent

    def empty(self) -> Any:
        return self.stock_class(**self.options)


def bottom_slots(config: PreTrainedConfig, depth: int) -> list[Slot]:
    slots = []
    for index, (kind, options) in enumerate(layer_kinds(config)[:depth]):
        if (stock_class := slot_class(kind)) is None:
            reason = f"layer {index} is of kind {kind}, for which transformers has no stock cache"
            raise unsupported(config.model_type, reason)
        slots.append(Slot(kind, options, stock_class))
    return slots
