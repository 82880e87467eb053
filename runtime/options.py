"""transformers' loading options that would silently part a model from its package or enclave."""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig

from semiopen.formats.errors import SealedError

_OTHER_WEIGHTS = ("gguf_file", "key_mapping", "state_dict", "variant")
_LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config")
_HARMLESS_SETTING = re.compile(
    r"""_name_or_path | architectures | auto_map | dtype | use_cache | return_dict | output_.*
      | .*_token_id | .*(dropout|pdrop).* | quantization_config | distributed_config
      | router_aux_loss_coef | id2label | label2id | transformers_version""",
    re.VERBOSE,
)


def refuse_other_weights(options: dict[str, Any]) -> None:
    refused = [name for name in _OTHER_WEIGHTS if options.get(name) is not None]
    if options.get("use_safetensors") is False:
        refused.append("use_safetensors=False")
    if (options.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        refused.append("An adapter's folder")
    if refused:
        raise SealedError(
            f"{refused[0]} cannot be used: a package runs only with its own signed weights."
        )


def with_checked_config(signed: PreTrainedConfig, options: dict[str, Any]) -> dict[str, Any]:
    """`options` with every config setting among them moved into one `config`."""
    given = options.get("config") or signed
    if not isinstance(given, PreTrainedConfig):
        raise SealedError("config must be a config object.", "Load it with AutoConfig.")
    config, rest = copy.deepcopy(given), {}
    for name, value in options.items():
        if name not in _LOADER_OPTIONS and hasattr(config, name):
            setattr(config, name, value)
        else:
            rest[name] = value
    ours, theirs = signed.to_dict(), config.to_dict()
    for name in sorted(ours.keys() | theirs.keys()):
        if theirs.get(name) != ours.get(name) and not _HARMLESS_SETTING.fullmatch(name):
            raise SealedError(
                f"The config's {name} cannot be changed: the enclave keeps the vendor's value.",
                "Ask the vendor for a package with that setting.",
            )
    return rest | {"config": config}
