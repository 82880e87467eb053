"""Noticing a change to a loaded model's config, which would reach only its open layers."""

import copy
import re
from typing import Any

from semiopen.runtime.architecture.stack import rotary_depends_on_length
from semiopen.runtime.packages.config_rules import config_is_sealed, is_harmless

# Masks and caches look for these even in the config of a family that does not declare them.
_UNDECLARED = ("sliding_window", "attention_chunk_size", "layer_types", "num_kv_shared_layers")
_ABOVE_THE_SEAL = (
    *("num_hidden_layers", "tie_word_embeddings", "initializer_range", "pretraining_tp"),
    *("final_logit_softcapping", "logit_scale", "logits_scaling", "problem_type"),
)
_BOOKKEEPING = re.compile(r"_.*|.*_plan|task_specific_params")


class ConfigWatch:
    """An attribute that the user adds for their own ends is no concern of this."""

    def __init__(self, config: Any, depth: int) -> None:
        free = [*_ABOVE_THE_SEAL]
        if not rotary_depends_on_length(config):
            free.append("max_position_embeddings")
        free = [config.attribute_map.get(name, name) for name in free]
        self._settings = {
            name: copy.deepcopy(vars(config).get(name))
            for name in (*vars(config), *_UNDECLARED)
            if not (name in free or is_harmless(name, None) or _BOOKKEEPING.fullmatch(name))
        }
        self._depth, self._total_layers = depth, config.num_hidden_layers

    def check(self, config: Any) -> None:
        now = vars(config)
        if now.get("is_causal") is False:
            raise config_is_sealed("is_causal")
        for name, value in self._settings.items():
            if now.get(name) != value and not self._agree_in_the_seal(value, now.get(name)):
                raise config_is_sealed(name)

    def _agree_in_the_seal(self, before: Any, after: Any) -> bool:
        is_by_layer = isinstance(before, list) and len(before) == self._total_layers
        return is_by_layer and list(after or ())[: self._depth] == before[: self._depth]
