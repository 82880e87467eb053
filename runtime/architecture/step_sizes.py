"""Estimating the memory of a pass through the sealed layers, in the stock model's own code."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from semiopen.formats.wire.frames import DTYPE_BYTES, Step
from semiopen.runtime.architecture.recurrence import Recurrence
from semiopen.runtime.architecture.slots import Slot
from semiopen.runtime.architecture.stack import causal_lm_class
from semiopen.runtime.compat.transformers import attention_implementation, supports_sdpa

_SCAN_COPIES = 24  # Of the widest activation. Mamba's scan holds three of eight times that width.
_USUAL_SCAN_CHUNK = 64


class StepSizes:
    """benchmarks/step_memory.py compares these estimates with what is measured."""

    def __init__(
        self, config: PreTrainedConfig, sealed: Sequence[Slot], width: int, widest: int
    ) -> None:
        """`width` is that of a token's states, and `widest` the longest side of any matrix."""
        layers = list(config.per_layer_config)[: len(sealed)]
        self._width, self._widest = width, widest
        self._experts = max(
            _largest(layer, "num_experts_per_tok", "top_k_experts") for layer in layers
        )
        # For each layer with attention: its heads, those that it keeps, and the width of each.
        self._heads = [
            _heads(layer) for layer, slot in zip(layers, sealed, strict=True) if slot.has_keys
        ]
        self._has_windows = any(slot.window for slot in sealed)
        self._holds_scores = (
            not supports_sdpa(causal_lm_class(config))
            or attention_implementation(config) == "eager"
            or any(not (slot.is_croppable or slot.is_recurrent) for slot in sealed)  # An indexer.
        )
        self._scan_chunk = max(
            _USUAL_SCAN_CHUNK, _largest(config, "chunk_size", "mamba_chunk_size")
        )

    def row_bytes(self, step: Step, piece: int, recurrence: Recurrence) -> int:
        """For one row of the batch."""
        value_bytes = DTYPE_BYTES[step.dtype]
        activations = piece * (4 * self._widest * self._experts + 8 * self._width) * 4
        output = step.length * self._width * value_bytes * (piece < step.length)
        scan = 6 * recurrence.state_bytes  # It is selected, copied and updated.
        if recurrence.state_bytes and not (step.past and step.length == 1):
            by_width = self._scan_chunk * _SCAN_COPIES * self._widest * 4
            scan += -(-piece // self._scan_chunk) * max(by_width, 5 * recurrence.chunk_bytes)
        return activations + output + scan + self._attention_bytes(step, piece)

    def _attention_bytes(self, step: Step, piece: int) -> int:
        if not self._heads:
            return 0
        # Keys and values are selected and then joined, and one layer's are spread over the heads.
        kept = 2 * sum(kept * width for _, kept, width in self._heads)
        spread = max(heads * width for heads, _, width in self._heads)
        per_pair = 0
        if self._holds_scores:
            per_pair = 12 * max(heads for heads, _, _ in self._heads)
        elif (
            step.has_padding
            or step.past
            or piece < step.length
            or self._has_windows
            or (step.has_positions and not step.keep)
        ):
            per_pair = 8  # A mask is built in full.
        per_key = 2 * (kept + spread) * DTYPE_BYTES[step.dtype] + per_pair * piece
        return per_key * step.total_length


def _heads(layer: PreTrainedConfig) -> tuple[int, int, int]:
    heads = layer.num_attention_heads
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    if getattr(layer, "kv_lora_rank", None):  # Latent attention expands to wider heads than that.
        parts = ("qk_nope_head_dim", "qk_rope_head_dim")
        width = max(width, sum(_largest(layer, part) for part in parts))
    return heads, getattr(layer, "num_key_value_heads", None) or heads, width


def _largest(config: PreTrainedConfig, *names: str) -> int:
    """Of the settings that this family has, under any of these names."""
    return max([1, *(n for name in names if isinstance(n := getattr(config, name, None), int))])
