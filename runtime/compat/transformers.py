"""What semiopen needs of transformers beyond its public interface."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    DummyLayer,
    DynamicCache,
    LinearAttentionCacheLayerMixin,
    get_layer_types_and_kwargs,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.initialization import guard_torch_init_functions

INITIALIZING_METHOD = "_initialize_weights"  # Loading calls this on a model for each module in it.
# These methods judge a class by the module that it comes from.
JUDGED_BY_MODULE = (
    "is_custom_code",
    "_can_set_attn_implementation",
    "_can_set_experts_implementation",
)


def decode_special_floats(fields: dict[str, Any]) -> Any:
    """A config.json holds infinity as {"__float__": "Infinity"}."""
    return PreTrainedConfig._decode_special_floats(fields)


def layer_kinds(config: PreTrainedConfig) -> list[tuple[str, dict[str, Any]]]:
    """Each layer's kind, and the options of its slot in a cache."""
    return list(zip(*get_layer_types_and_kwargs(config), strict=True))


def slot_class(kind: str) -> type | None:
    """The class of a dynamic cache's slot for a layer of this kind."""
    return DYNAMIC_LAYER_TYPE_MAPPING.get(kind)


def is_recurrent_slot(stock_class: type) -> bool:
    return issubclass(stock_class, LinearAttentionCacheLayerMixin)


def is_unused_slot(stock_class: type) -> bool:
    """That of a layer with no attention, or one that reads another layer's keys and values."""
    return issubclass(stock_class, DummyLayer)


def set_slot_length(layer: Any, length: int) -> None:
    """For the kinds of slot that count their tokens, since their tensors do not show how many."""
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = length
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear = torch.tensor(length)


def is_stock_cache(cache: Any) -> bool:
    """A family's own subclass keeps state beside its slots."""
    return type(getattr(cache, "self_attention_cache", cache)) is DynamicCache


def attention_implementation(config: Any) -> str:
    return config._attn_implementation or ""


def supports_sdpa(model_class: Any) -> bool:
    return bool(model_class._supports_sdpa)


def wider_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Patterns for the tensors that a model of this dtype holds in another."""
    return dict(model._get_dtype_plan(dtype))


def initialize_buffers(model: Any) -> None:
    """Compute what a checkpoint does not hold, and leave every parameter alone."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def never_initialize(module: Any) -> None:
    """Loading would otherwise go by the module's class, and look for that class's parameters."""
    module._is_hf_initialized = True


def initialize_loaded(model: Any, module: Any) -> None:
    """Do to a module what the stock loader does after filling it, which should be nothing."""
    for parameter in module.parameters():
        parameter._is_hf_initialized = True
    with guard_torch_init_functions():
        model._init_weights(module)


def initialize_module(model: Any, module: torch.nn.Module) -> None:
    """Give one of the model's modules the values that it has before any training."""
    model._init_weights(module)


def skip_when_loading(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {
        *model._keys_to_ignore_on_load_unexpected,
        *patterns,
    }


@contextlib.contextmanager
def not_saving(model: Any, names: Iterable[str]) -> Iterator[None]:
    before = model._keys_to_ignore_on_save
    model._keys_to_ignore_on_save = {*(before or ()), *names}
    try:
        yield
    finally:
        model._keys_to_ignore_on_save = before


def saves_only_its_adapter(model: Any) -> bool:
    """This is so once `add_adapter` or `load_adapter` has been called."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def is_from_auto_class(load_options: dict[str, Any]) -> bool:
    return bool(load_options.get("_from_auto"))


def take_adapter(load_options: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """An auto class, given an adapter's folder, passes that and its options beside the base."""
    adapter_options = dict(load_options.pop("adapter_kwargs", None) or {})
    return adapter_options.pop("_adapter_model_path", None), adapter_options


# These log a failure in the model's process, with its traceback.
SERVER_LOGGERS = ("transformers.cli.serving.model_manager", "transformers.cli.serving.utils")


def offer_to_the_server(model_class: type) -> None:
    """`transformers serve` takes the class named in `architectures` from transformers itself."""
    from transformers.cli.serving import model_manager

    # Importing parts of transformers can replace its entry in sys.modules, so this is the server's.
    setattr(vars(model_manager)["transformers"], model_class.__name__, model_class)


def add_to_the_servers_app(middleware: Any) -> None:
    """Within the server's own middleware, which then also treats the answers that this gives."""
    from transformers.cli.serving import server

    build = server.build_server

    def build_with_it(*args: Any, **options: Any) -> Any:
        app = build(*args, **options)
        app.user_middleware.append(middleware)
        return app

    server.build_server = build_with_it


def served_error(text: str) -> tuple[str, str]:
    """The type's name and the words of an error, from the text that leaves the model's process."""
    name, _, words = text.partition(": ")
    return name, words


def in_loading_order(names: Iterable[str]) -> list[str]:
    """Experts are stacked in this order, in which 2 comes before 10."""
    return sorted(names, key=dot_natural_key)


class KeyMap:
    """transformers' own rules for turning names in a checkpoint into names in a model."""

    def __init__(self, model: Any, dequantiser: Any = None) -> None:
        rules = get_model_conversion_mapping(model, hf_quantizer=dequantiser)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._known = dict.fromkeys(model.state_dict(), True)

    def target(self, source: str) -> str | None:
        return self.rule(source)[0]

    def rule(self, source: str) -> tuple[str | None, str | None]:
        """The model's name for `source`, if any, and the pattern of the converter it needs."""
        name, pattern = rename_source_key(
            source, self._renamings, self._converters, self._prefix, self._known
        )
        if name in self._known:
            return name, pattern
        return source if source in self._known else None, None

    def new_converter(self, pattern: str) -> Any:
        return copy.deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
