"""transformers' loading options that would silently part a model from its package or enclave."""

import copy
import json
import re
import warnings
from typing import Any

from transformers import PreTrainedConfig

from semiopen.formats.errors import SealedError, SemiOpenError, SemiOpenWarning
from semiopen.formats.package.derived import DerivedPackage, Head
from semiopen.formats.package.signed import CONFIG_FILE
from semiopen.runtime.architecture.heads import weightless
from semiopen.runtime.architecture.stack import build_config, find_stack

_OTHER_WEIGHTS = ("gguf_file", "key_mapping", "state_dict", "variant")
_LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config")
_NEVER_SAVED = ("_name_or_path", "architectures", "auto_map", "distributed_config")
_OF_OTHER_HEADS = ("problem_type", "token_classification_bias")
_HARMLESS_SETTING = re.compile(
    r"""_name_or_path | architectures | auto_map | dtype | use_cache | return_dict
      | output_(attentions | hidden_states | router_logits | scores | logits | past)
      | .*_token_id | .*(dropout|pdrop).* | quantization_config | distributed_config
      | router_aux_loss_coef | id2label | label2id | transformers_version""",
    re.VERBOSE,
)


def refuse_other_weights(options: dict[str, Any]) -> None:
    refused = [name for name in _OTHER_WEIGHTS if options.get(name)]
    if options.get("use_safetensors") is False:
        refused.append("use_safetensors=False")
    if refused:
        raise SealedError(
            f"{refused[0]} cannot be used: a package runs only with its own signed weights."
        )


def checked_derived_config(derived: DerivedPackage) -> PreTrainedConfig:
    """A derived package's config is unsigned, so it is held to the vendor's."""
    fields = json.loads((derived.signed.folder / CONFIG_FILE).read_bytes())
    config = build_config(fields)
    _refuse_changes(build_config(json.loads(derived.derivation.vendor_config)), config)
    _refuse_other_quantisers(fields)
    return config


def _refuse_other_quantisers(fields: dict[str, Any]) -> None:
    quantised = fields.get("quantization_config")
    # Other methods may fetch kernels from a hub, and run them.
    if quantised and not (
        isinstance(quantised, dict) and quantised.get("quant_method") == "bitsandbytes"
    ):
        raise SealedError("A saved fine-tune may be quantised only by bitsandbytes.")


def with_checked_config(own: PreTrainedConfig, options: dict[str, Any]) -> dict[str, Any]:
    """`options` with every config setting among them moved into one `config`."""
    given = options.get("config") or own
    if not isinstance(given, PreTrainedConfig):
        raise SealedError("config must be a config object.", "Load it with AutoConfig.")
    config, rest = copy.deepcopy(given), {}
    for name, value in options.items():
        if name not in _LOADER_OPTIONS and hasattr(config, name):
            try:
                setattr(config, name, value)
            except Exception as error:  # Each family validates in its own way.
                reason = " ".join(str(error).split())
                raise SemiOpenError(f"transformers refuses {name}={value!r}: {reason}") from error
        else:
            rest[name] = value
    _refuse_changes(own, config)
    return rest | {"config": config}


def derived_config(
    vendor_config: str, config: PreTrainedConfig, is_untied: bool, head: Head
) -> dict[str, Any]:
    """The vendor's config.json, with the settings of `config` that a customer may change."""
    fields: dict[str, Any] = json.loads(vendor_config)
    fields.pop("torch_dtype", None)
    saved = json.loads(config.to_json_string(use_diff=False))
    # A causal model has no use for those, and the first release would refuse them.
    left_out = _NEVER_SAVED + (_OF_OTHER_HEADS if head == "causal-lm" else ())
    for name, value in _changes(vendors := build_config(fields), config).items():
        if _reaches_the_layers(vendors, name, value):
            message = f"The config's {name} is not saved: the enclave keeps the vendor's value."
            warnings.warn(message, SemiOpenWarning, stacklevel=4)
        elif name not in left_out:
            fields[name] = saved.get(name)
    if is_untied and getattr(config, "tie_word_embeddings", False):
        fields["tie_word_embeddings"] = False
    _refuse_other_quantisers(fields)
    return fields


def _changes(before: PreTrainedConfig, after: PreTrainedConfig) -> dict[str, Any]:
    old, new = before.to_dict(), after.to_dict()
    return {n: new.get(n) for n in sorted(old.keys() | new.keys()) if new.get(n) != old.get(n)}


def is_harmless(name: str, value: Any) -> bool:
    is_untying = name == "tie_word_embeddings" and value is False
    return is_untying or name in _OF_OTHER_HEADS or _HARMLESS_SETTING.fullmatch(name) is not None


def _reaches_the_layers(config: PreTrainedConfig, name: str, value: Any) -> bool:
    """A token's id is harmless, unless the layers take a copy as they are built."""
    if not name.endswith("_token_id"):
        return not is_harmless(name, value)
    layers = find_stack(weightless(config, "causal-lm")).layers
    return any(name in vars(module) for module in layers.modules())


def _refuse_changes(before: PreTrainedConfig, after: PreTrainedConfig) -> None:
    for name, value in _changes(before, after).items():
        if _reaches_the_layers(before, name, value):
            raise config_is_sealed(name)


def config_is_sealed(name: str) -> SealedError:
    return SealedError(
        f"The config's {name} cannot be changed: the enclave keeps the vendor's value.",
        "Ask the vendor for a package with that setting.",
    )
