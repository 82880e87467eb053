"""The model and package that the rows share, and how each contender loads them."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.speed.harness import Bench, Trial, Worker

MODEL = "HuggingFaceTB/SmolLM2-135M"
STOCK = "transformers"
ENGINES = {"ONNX enclave": {}, "torch enclave": {"SEMIOPEN_ENGINE": "torch"}}

_TINY = {
    "hidden_size": 96,
    "head_dim": 32,  # The least that vLLM's kernels take.
    "intermediate_size": 64,
    "num_attention_heads": 3,
    "num_hidden_layers": 3,
}


@functools.cache
def source(bench: Bench, name: str = MODEL) -> Path:
    """A local folder, so that no contender waits for the hub."""
    with Worker(fetching) as worker:
        tiny_folder = bench.folder / name if bench.quick else None
        return Path(worker(name, tiny_folder).answer)


@functools.cache
def package(bench: Bench, layers: int, name: str = MODEL) -> Path:
    output = bench.folder / f"{Path(name).name}-package-{layers}"
    with Worker(packing) as worker:
        return Path(worker(source(bench, name), output, layers).answer)


def half_of_the_layers(bench: Bench) -> int:
    config = json.loads((source(bench) / "config.json").read_text())
    return (config["num_hidden_layers"] + 1) // 2


def sealed_words(layers: int) -> str:
    """For the name of a row. Rows seal one layer unless they say otherwise."""
    return f"{layers} layers sealed, " if layers > 1 else ""


def fetching() -> Callable[[str, str | None], Trial]:
    from huggingface_hub import snapshot_download

    def fetch(name: str, tiny_folder: str | None) -> Trial:
        if tiny_folder is None:
            wanted = ["*.json", "*.txt", "model.safetensors"]
            return Trial(0, snapshot_download(name, allow_patterns=wanted))
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, **_TINY))
        model.save_pretrained(tiny_folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(tiny_folder)
        return Trial(0, tiny_folder)

    return fetch


def packing() -> Callable[[str, str, int], Trial]:
    import semiopen

    warnings.filterwarnings("ignore", "This package (seals|leaves open)")  # None is shipped.

    def pack(source: str, output: str, layers: int) -> Trial:
        packed = semiopen.pack(source, output, layers=layers, onnx=True, allow_fewer_layers=True)
        return Trial(0, str(packed.output))

    return pack


@contextmanager
def loaded(
    bench: Bench, set_up: Callable[[str, bool], Any], layers: int = 1
) -> Iterator[dict[str, Worker]]:
    """Workers that have run `set_up(path, is_stock)`: the stock model's, then each engine's."""
    packed = package(bench, layers)
    with ExitStack() as stack:
        workers = {STOCK: stack.enter_context(Worker(set_up, source(bench), True))}
        for name, environment in ENGINES.items():
            worker = Worker(set_up, packed, False, environment=environment)
            workers[name] = stack.enter_context(worker)
        yield {name: worker.ready() for name, worker in workers.items()}


def loader(is_stock: bool) -> Callable[[str], Any]:
    """Does the imports, so that they can be timed apart from the loading."""
    import torch

    # By name, or transformers would put off importing the family's code until it loads.
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    if is_stock:
        return functools.partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    from semiopen import SemiOpenModel

    return functools.partial(SemiOpenModel.from_pretrained, dtype=torch.float32)


def generate(model: Any, batch: int, length: int, new_tokens: int, **options: Any) -> Any:
    """Greedy tokens after a fixed random prompt."""
    import torch

    ids = torch.randint(100, 40_000, (batch, length), generator=torch.Generator().manual_seed(0))
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )[:, length:].tolist()
