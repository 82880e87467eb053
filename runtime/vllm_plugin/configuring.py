"""Checking a package before vLLM reads any of it, and setting vLLM up to serve it."""

import re
from typing import Any

from vllm.config import VllmConfig

from semiopen.formats.package.file_faults import Fault, refuse_faults, unlisted_file
from semiopen.formats.package.file_kinds import is_litter, is_tokenizer_file
from semiopen.runtime.architecture.stack import causal_lm_class
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.opening import LoadOptions, OpenedPackage, open_for_use
from semiopen.runtime.vllm_plugin.extended import extended
from semiopen.runtime.vllm_plugin.replies import explain_failures
from semiopen.runtime.vllm_plugin.served import Served
from semiopen.runtime.vllm_plugin.stored import StoredModel
from semiopen.runtime.vllm_plugin.unsupported import (
    refuse_engine_settings,
    refuse_model_settings,
    refuse_options,
)

# vLLM reads more than transformers does: another kind of config, a quantiser's, or a setting that
# lowers the case of every prompt. It looks in subfolders for Mistral's layout.
_READ_BY_VLLM = re.compile(r"[^/]*(config|params|modules)[^/]*\.json|(.*/)?consolidated.*", re.I)


def open_named_package(options: Any) -> Served:
    """Point vLLM's options at the checked folder, and at the stock model's class."""
    refuse_options(options)
    hub = Hub(revision=options.revision, token=options.hf_token, cache_dir=options.download_dir)
    package = open_for_use(options.model, LoadOptions.read(), hub)
    refuse_faults(package.signed.folder, package.file_faults() or _unlisted_files(package))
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


def _unlisted_files(package: OpenedPackage) -> list[Fault]:
    folder, derived = package.signed.folder, package.derived
    listed = derived.derivation.files if derived else package.signed.digests
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return [
        unlisted_file(name, "is not part of the package")
        for name in sorted(filter(_READ_BY_VLLM.fullmatch, names))
        if not (name in listed or is_tokenizer_file(name) or is_litter(name))
    ]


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
