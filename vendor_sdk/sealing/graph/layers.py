"""The layers that a graph holds, and the models that a config alone rules out."""

from transformers import PreTrainedConfig

from semiopen.runtime.architecture.layer_output import token_shape
from semiopen.runtime.architecture.quantisation import quantisation_method
from semiopen.runtime.architecture.slots import Slot, bottom_slots
from semiopen.runtime.architecture.stack import rotary_depends_on_length, unsupported
from semiopen.vendor_sdk.sealing.graph.extra import WITHOUT_ONNX
from semiopen.vendor_sdk.sources.failures import refusing_failures


def graph_layers(config: PreTrainedConfig, depth: int) -> list[Slot]:
    """The bottom `depth` layers. Refuses a model of which the config shows that it has no graph."""
    if quantisation_method(config):
        reason = "its weights are quantised, and an ONNX graph uses them as they are stored"
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    if rotary_depends_on_length(config):
        reason = "its rotary scaling changes with the length"
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    layers = bottom_slots(config, depth)
    for index, slot in enumerate(layers):
        if not slot.is_ordinary:
            reason = (
                f"layer {index} is of kind {slot.kind}, whose cache the ONNX engine does not keep"
            )
            raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    with refusing_failures(config, "it does not run up to its first layer"):
        has_streams = token_shape(config) != (config.hidden_size,)
    if has_streams:
        reason = "its layers pass on several residual streams, and a graph gives only one"
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)
    return layers
