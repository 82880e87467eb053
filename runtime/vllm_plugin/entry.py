"""The entry point. Every vLLM process calls it, whatever its release and its model.

So it wraps only the two methods that turn options into a config. All else is set in the config of
a package, and no other model meets it.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.runtime.vllm_plugin.versions import require_tested_vllm

_FOUND = "_semiopen"  # On the options: their `Served` package, or None for another model.


def register() -> None:
    from vllm.engine.arg_utils import EngineArgs

    EngineArgs.create_model_config = _opening_packages(EngineArgs.create_model_config)
    EngineArgs.create_engine_config = _opening_packages(EngineArgs.create_engine_config)


def _opening_packages(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_config(options: Any, *args: Any, **kwargs: Any) -> Any:
        if _FOUND not in vars(options) and not _names_a_package(options):
            setattr(options, _FOUND, None)
        if getattr(options, _FOUND, True) is None:
            return create(options, *args, **kwargs)
        require_tested_vllm()
        from semiopen.runtime.vllm_plugin.configuring import configure, open_named_package

        if _FOUND not in vars(options):
            setattr(options, _FOUND, open_named_package(options))
        return configure(create(options, *args, **kwargs), getattr(options, _FOUND))

    return create_config


def _names_a_package(options: Any) -> bool:
    from transformers import PreTrainedConfig

    try:
        if Path(options.model).is_file():  # transformers would read all of it, as a config.
            return False
        if Path(options.model, MANIFEST_FILE).exists():
            return True
        fields, _ = PreTrainedConfig.get_config_dict(
            options.model, revision=options.revision, token=options.hf_token
        )
        return fields.get("architectures") == ["SemiOpenModel"]
    except Exception:  # vLLM has other places to look, and by itself it cannot load a package.
        return False
