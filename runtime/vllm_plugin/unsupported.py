"""vLLM's settings that would part the open layers from the sealed ones, or run other weights."""

from typing import Any

import torch
from vllm import envs
from vllm.distributed.utils import get_pp_indices

from semiopen.formats.errors import SealedError
from semiopen.formats.package.manifest import Manifest
from semiopen.runtime.architecture.stack import unscaled_length

_OWN_CONFIG = "the enclave keeps the vendor's config"
_OWN_WEIGHTS = "a package runs only with its own signed weights"
_WHOLE_BATCH = "the first open layer must get each step's tokens together"


def refuse_options(options: Any) -> None:
    """These are as the user gave them."""
    _refuse_any(
        (options.hf_overrides, "--hf-overrides", _OWN_CONFIG),
        (options.hf_config_path, "--hf-config-path", _OWN_CONFIG),
        (options.config_format not in ("auto", "hf"), "--config-format", _OWN_CONFIG),
        (options.load_format not in ("auto", "hf", "safetensors"), "--load-format", _OWN_WEIGHTS),
        (options.model_weights, "model_weights", _OWN_WEIGHTS),
    )


def refuse_model_settings(model: Any) -> None:
    _refuse_any((model.runner_type != "generate", "Pooling", "vLLM serves it only to generate"))
    config = model.hf_config
    is_rescaled = (getattr(config, "routed_scaling_factor", None) or 1) != 1
    if is_rescaled and model.dtype == torch.float16 and not model.using_transformers_backend():
        raise SealedError(
            "In fp16, vLLM scales this model's states down in layer 0, which is sealed.",
            "Pass --dtype bfloat16.",
        )
    if (unscaled := unscaled_length(config)) is None:
        return
    # Past this length the enclave rescales as a text grows, while vLLM scales once for all.
    if model.max_model_len > unscaled:
        raise SealedError(
            f"Past {unscaled:,} tokens, vLLM and the enclave would scale this model's positions "
            "differently.",
            f"Pass --max-model-len {unscaled}.",
        )
    if "dynamic" in str(config.rope_parameters) and not model.using_transformers_backend():
        raise SealedError(
            "vLLM's own code for this model scales its positions otherwise than the enclave.",
            "Pass --model-impl transformers.",
        )


def refuse_engine_settings(config: Any, manifest: Manifest) -> None:
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    _refuse_any(
        (config.weight_transfer_config, "Weight transfer", _OWN_WEIGHTS),
        (parallel.enable_elastic_ep, "Elastic expert parallelism", _OWN_WEIGHTS),
        (envs.VLLM_USE_RUST_FRONTEND, "The Rust front end", "it reads files that are unchecked"),
        (
            getattr(config.kernel_config, "monokernel", False),
            "--monokernel",
            "it decodes without calling the layers in turn",
        ),
        (parallel.use_ubatching, "Dual-batch overlap", _WHOLE_BATCH),
        (parallel.prefill_context_parallel_size > 1, "Prefill context parallelism", _WHOLE_BATCH),
        (
            parallel.distributed_executor_backend == "external_launcher",
            "The external_launcher backend",
            "only one of its schedulers would learn that the enclave had failed",
        ),
        (
            transfer and transfer.kv_connector,
            "A KV connector or KV offloading",
            "it could keep the cache of a step in which the enclave failed",
        ),
    )
    sealed, total = manifest.sealed_layers, manifest.total_layers
    if get_pp_indices(total, 0, parallel.pipeline_parallel_size)[1] <= sealed:
        raise SealedError(
            f"The first stage of the pipeline would hold none but the {sealed} sealed layers.",
            f"Set VLLM_PP_LAYER_PARTITION to share out all {total} layers, with more than "
            f"{sealed} in the first stage.",
        )


def _refuse_any(*settings: tuple[object, str, str]) -> None:
    for is_set, name, reason in settings:
        if is_set:
            raise SealedError(f"{name} cannot be used with a package: {reason}.")
