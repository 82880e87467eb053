"""Checking a package before vLLM reads any of it, and setting vLLM up to serve it."""

from typing import Any

from vllm.config import VllmConfig

from semiopen.formats.package.file_faults import refuse_faults
from semiopen.runtime.architecture.stack import causal_lm_class
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.opening import LoadOptions, open_for_use
from semiopen.runtime.vllm_plugin.extended import extended
from semiopen.runtime.vllm_plugin.replies import explain_failures
from semiopen.runtime.vllm_plugin.served import Served
from semiopen.runtime.vllm_plugin.stored import StoredModel
from semiopen.runtime.vllm_plugin.unsupported import (
    refuse_engine_settings,
    refuse_model_settings,
    refuse_options,
)


def open_named_package(options: Any) -> Served:
    """Point vLLM's options at the checked folder, and at the stock model's class."""
    refuse_options(options)
    hub = Hub(revision=options.revision, token=options.hf_token, cache_dir=options.download_dir)
    package = open_for_use(options.model, LoadOptions.read(), hub)
    refuse_faults(package.signed.folder, package.file_faults())
    stored, served = StoredModel(package), Served.describing(package)
    stored.require_servable()
    options.served_model_name = options.served_model_name or options.model
    if options.tokenizer in (None, options.model):
        options.tokenizer, options.tokenizer_revision = served.folder, None
    options.model, options.revision = served.folder, None
    options.hf_overrides = {
        "architectures": [causal_lm_class(stored.config).__name__],
        "auto_map": {},
    }
    return served


def configure(config: Any, served: Served) -> Any:
    """`config` is the model's alone, or the whole engine's."""
    if not isinstance(config, VllmConfig):
        refuse_model_settings(config)
        return config
    refuse_engine_settings(config, served.reopen().signed.manifest)
    served.record_in(config)
    parallel, scheduling = config.parallel_config, config.scheduler_config
    parallel.worker_cls = extended("worker", parallel.worker_cls)
    stock = scheduling.get_scheduler_cls()
    scheduling.scheduler_cls = extended("scheduler", f"{stock.__module__}.{stock.__name__}")
    explain_failures()
    return config
