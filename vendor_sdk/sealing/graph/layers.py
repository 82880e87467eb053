"""What a graph keeps and sees in each sealed layer, and what a config alone rules out."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from semiopen.runtime.architecture.layer_output import token_shape
from semiopen.runtime.architecture.quantisation import quantisation_method
from semiopen.runtime.architecture.stack import rotary_depends_on_length, unsupported
from semiopen.runtime.compat.transformers import layer_kinds
from semiopen.vendor_sdk.sealing.graph.extra import WITHOUT_ONNX
from semiopen.vendor_sdk.sources.failures import refusing_failures

# For each kind of layer: the name of its attention's mask, and whether it is recurrent.
_KINDS = {
    "full_attention": ("full_attention", False),
    "sliding_attention": ("sliding_attention", False),
    "chunked_attention": ("chunked_attention", False),
    "conv": (None, True),
    "linear_attention": (None, True),
    "hybrid": ("full_attention", True),
    "hybrid_sliding": ("sliding_attention", True),
    "dummy": (None, False),
}


@dataclass(frozen=True)
class GraphLayer:
    kind: str
    mask: str | None  # None if the layer keeps no keys and values.
    window: int | None  # The length of its sliding window, or of its chunks.
    states: int  # How many convolutions or recurrences it may carry from token to token.

    @property
    def is_chunked(self) -> bool:
        return self.mask == "chunked_attention"


def graph_layers(config: PreTrainedConfig, depth: int) -> list[GraphLayer]:
    """The bottom `depth` layers. Refuses a model of which the config shows that it has no graph."""
    if quantisation_method(config):
        reason = "its weights are quantised, and an ONNX graph uses them as they are stored"
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    if rotary_depends_on_length(config):
        reason = "its rotary scaling changes with the length"
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    layers = []
    for index, (kind, options) in enumerate(layer_kinds(config)[:depth]):
        if kind not in _KINDS:
            reason = f"layer {index} is of kind {kind}, whose cache the ONNX engine does not keep"
            raise unsupported(config.model_type, reason, WITHOUT_ONNX)
        mask, is_recurrent = _KINDS[kind]
        states = options["number_of_states"] if is_recurrent else 0
        layers.append(GraphLayer(kind, mask, options.get("sliding_window"), states))
    with refusing_failures(config, "it does not run up to its first layer"):
        has_streams = token_shape(config) != (config.hidden_size,)
    if has_streams:
        reason = "its layers pass on several residual streams, and a graph gives only one"
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    return layers


def has_attention(config: PreTrainedConfig) -> bool:
    return any(_KINDS.get(kind, (kind,))[0] for kind, _ in layer_kinds(config))
