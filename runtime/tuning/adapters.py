"""Refusing adapters and weights for sealed layers, which loaders would skip in silence."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from semiopen.formats.errors import SealedError
from semiopen.runtime.architecture.stack import Stack, find_stack
from semiopen.runtime.tuning.provenance import Provenance

_NAMING_SETTINGS = ("target_modules", "target_parameters", "modules_to_save")


def _saved_config(source: str, peft_options: dict[str, Any]) -> Any:
    """None for an adapter that was saved without one."""
    from huggingface_hub.errors import EntryNotFoundError
    from peft import PeftConfig

    file = Path(source, peft_options.get("subfolder") or "", "adapter_config.json")
    if Path(source).is_dir() and not file.is_file():
        return None  # PEFT would ask the hub for a repo of that name.
    try:
        return PeftConfig.from_pretrained(source, **peft_options)
    except ValueError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


class AdapterRules:
    def __init__(self, stack: Stack, provenance: Provenance) -> None:
        depth = provenance.package.sealed_layers
        indexes = "|".join(map(str, range(depth)))
        self.sealed_name = re.compile(rf"(^|\.){stack.path.rpartition('.')[2]}\.({indexes})(\.|$)")
        self._open_layers = range(depth, len(stack.layers))
        self._provenance = provenance

    def check_config(self, config: Any) -> None:
        self._provenance.check_adapter(config)
        if getattr(config, "layer_replication", None):
            raise SealedError("layer_replication cannot be used on a model with sealed layers.")
        layers = getattr(config, "layers_to_transform", None)
        layers = [layers] if isinstance(layers, int) else layers or []
        if sealed := [str(index) for index in layers if 0 <= index < self._open_layers.start]:
            raise self._refusal(f"layers_to_transform names layer {', '.join(sealed)}")
        for setting in _NAMING_SETTINGS:
            names = getattr(config, setting, None) or []
            for name in [names] if isinstance(names, str) else sorted(names):
                if self.sealed_name.search(name.replace("\\.", ".")):
                    raise self._refusal(f"{setting} names {name}")

    def check_names(self, names: Iterable[str]) -> None:
        if sealed := sorted(filter(self.sealed_name.search, names)):
            more = f" and {len(sealed) - 1} more" if len(sealed) > 1 else ""
            raise self._refusal(f"these weights hold {sealed[0]}{more}")

    def _refusal(self, cause: str) -> SealedError:
        layers = self._open_layers
        instead = "Every layer is sealed, so train only the head and the final norm"
        if layers:
            instead = f"Use layers {layers[0]} to {layers[-1]} only, as with layers_to_transform"
        return SealedError(
            f"Sealed layers cannot be adapted or loaded, and {cause}.",
            f"{instead}. If PEFT has already changed this model, load it again.",
        )


class AdapterGuard(AdapterRules):
    """Holds a model to the rules, by whichever way an adapter comes."""

    def __init__(self, model: Any, provenance: Provenance) -> None:
        super().__init__(stack := find_stack(model), provenance)
        # PEFT's own dict, to which it adds later adapters without telling the model.
        self.configs: Mapping[str, Any] = {}
        stack.owner.register_forward_pre_hook(self._before_forward)
        model.register_load_state_dict_pre_hook(self._before_loading)
        model.register_state_dict_pre_hook(self._before_saving)

    def attach(self, configs: Mapping[str, Any]) -> None:
        for config in configs.values():
            self.check_config(config)
        self.configs = configs
        self._before_saving()

    def check_before_loading(
        self,
        source: Any,
        config: Any,
        state: Mapping[str, Any] | None,
        peft_options: dict[str, Any],
    ) -> None:
        """For transformers' load_adapter, which does not go through load_state_dict."""
        from peft import PeftConfig, load_peft_weights

        if source is not None:
            source = str(source)
            # Given both a config and tensors, the loader asks no hub, so neither does this.
            if config and (not state or Path(source).is_dir()):
                self._provenance.check_adapter(_saved_config(source, peft_options))
            config = config or PeftConfig.from_pretrained(source, **peft_options)
            state = state or load_peft_weights(source, device="cpu", **peft_options)
        self.check_config(config)
        self.check_names(state or ())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, owner: nn.Module, _: Any) -> None:
        for config in self.configs.values():
            self.check_config(config)

    def _before_loading(self, model: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        self._provenance.check_names(state)
        for config in self.configs.values():
            self._provenance.check_adapter(config)
        # A resuming Trainer offers every file in the index, and so the shard's ciphertext.
        self.check_names(
            name.removeprefix(prefix)
            for name, tensor in state.items()
            if name.startswith(prefix) and getattr(tensor, "dtype", None) != torch.uint8
        )

    def _before_saving(self, *_: Any) -> None:
        """Each time, since adapters come unannounced, and one config may serve several models."""
        for config in self.configs.values():
            self._provenance.mark_when_saved(config)
