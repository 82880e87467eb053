"""What tests do with an `LLM`, in vLLM's environment."""

import importlib

import torch
import vllm
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.sampling_params import StructuredOutputsParams

llm = None


def import_ahead():
    for name in ("v1.worker.cpu_worker", "model_executor.models.transformers", "v1.engine.core"):
        importlib.import_module(f"vllm.{name}")
    # vLLM would start a whole new Python to look at each model's class, so as not to wake CUDA.
    registry._run_in_subprocess = lambda look: look()


def start(model, **options):
    global llm
    llm = LLM(model, disable_log_stats=False, **options)


def stop():
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


def claim_version(version):
    vllm.__version__ = version


def describe():
    config = llm.llm_engine.vllm_config
    return {
        "is_v2": getattr(config, "use_v2_model_runner", True),
        "backend": "transformers" if config.model_config.using_transformers_backend() else "vllm",
        "layers_with_a_cache": len(config.compilation_config.static_forward_context),
        "worker": config.parallel_config.worker_cls,
        "is_async": config.scheduler_config.async_scheduling,
        "name": config.model_config.served_model_name,
    }


def reload_weights(**options):
    llm.collective_rpc("reload_weights", kwargs=options)


def stream_input(ids):
    """Why a request that may be continued has ended. `LLM` has no way to make one."""
    engine, prompt = llm.llm_engine, {"type": "token", "prompt_token_ids": ids}
    request = engine.input_processor.process_inputs(
        "streamed", prompt, SamplingParams(max_tokens=1), ("generate",), resumable=True
    )
    engine.add_request("streamed", request, request.params)
    while not (results := engine.step()):
        pass
    assert not engine.has_unfinished_requests()
    return results[0].outputs[0].stop_reason


def counted(metric):
    return sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{metric}")


def generate(prompts, tokens=6, adapters=None, regex=None, salt=None, **sampling):
    """A prompt is its ids, or the shape of its embeddings. `tokens` may be a list, as `adapters`
    is: one for each prompt.
    """
    usual = {"temperature": 0, "logprobs": 0, "ignore_eos": not regex}
    if regex:
        usual["structured_outputs"] = StructuredOutputsParams(regex=regex)
    counts = tokens if isinstance(tokens, list) else [tokens] * len(prompts)
    inputs = [
        {"prompt_embeds": torch.zeros(each)}
        if isinstance(each, tuple)
        else {"prompt_token_ids": each, **({"cache_salt": salt} if salt else {})}
        for each in prompts
    ]
    return summaries(
        llm.generate(
            inputs,
            [SamplingParams(max_tokens=count, **usual | sampling) for count in counts],
            lora_request=adapters and [each and _adapter(str(each)) for each in adapters],
            use_tqdm=False,
        )
    )


_numbers = {}


def _adapter(folder):
    return LoRARequest(folder, _numbers.setdefault(folder, len(_numbers) + 1), folder)


def summaries(results):
    return [
        {
            "tokens": list(output.token_ids),
            "text": output.text,
            "logprob": output.cumulative_logprob,
            "finish": output.finish_reason,
            "cached": result.num_cached_tokens,
        }
        for result in results
        for output in result.outputs
    ]
