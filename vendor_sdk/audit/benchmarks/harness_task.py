"""A loaded task of lm-evaluation-harness, or a group of them, as one benchmark."""

import copy
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Real
from statistics import fmean
from typing import Any

import torch

from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.audit.benchmarks.benchmark import Marks, subset
from semiopen.vendor_sdk.audit.benchmarks.paper import paper_group

_METRICS = ("acc", "exact_match", "pass@1", "pass_at_1", "f1", "HasAns_F1", "acc_norm")
_BATCH_SIZE = 4  # The harness keeps the logits of every position.
_SEED = 1234  # The harness's own, for few-shot examples.
_CODE_SWITCH = "HF_ALLOW_CODE_EVAL"


@contextmanager
def code_execution(allowed: bool) -> Iterator[None]:
    """Set the switch of the harness's code runner, whatever the environment had."""
    previous = os.environ.get(_CODE_SWITCH)
    os.environ[_CODE_SWITCH] = str(int(allowed))
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_CODE_SWITCH]
        else:
            os.environ[_CODE_SWITCH] = previous


class HarnessBenchmark:
    def __init__(
        self,
        name: str,
        tasks: dict[str, Any],
        max_items: int | None,
        allow_code: bool,
        metric: str | None,
    ) -> None:
        self.name = name
        self._allow_code = allow_code
        self._metrics = (metric,) if metric else _METRICS
        every = [(key, n) for key in sorted(tasks) for n in range(len(tasks[key].eval_docs))]
        if not every:
            raise SemiOpenError(f"The task {name} has no items.", "Check its data and its split.")
        self._chosen: defaultdict[str, list[int]] = defaultdict(list)
        for key, n in subset(every, max_items):
            self._chosen[key].append(n)
        self._tasks = {key: tasks[key] for key in self._chosen}
        self._texts: list[str] = []
        chances = []
        for key, task in self._tasks.items():
            if not any(task.higher_is_better().values()):
                raise SemiOpenError(
                    f"The task {key} has no score on which higher is better, so it has no ratio.",
                    "For perplexity, pass its text with --eval.",
                )
            docs = task.eval_docs
            for doc in (docs[n] for n in self._chosen[key]):
                self._texts += _strings([task.doc_to_text(doc), doc])
                is_choice = task.OUTPUT_TYPE == "multiple_choice"
                chances.append(1 / len(task.doc_to_choice(doc)) if is_choice else 0.0)
        self._chance = fmean(chances)

    def fingerprint(self) -> str:
        settings = [task.dump_config() for task in self._tasks.values()]
        docs = [task.eval_docs[n] for key, task in self._tasks.items() for n in self._chosen[key]]
        return re.sub(r" at 0x[0-9a-f]+", "", repr((settings, self._metrics, docs)))  # Addresses.

    def texts(self) -> list[str]:
        return list(dict.fromkeys(self._texts))

    def score(self, model: Any, tokenizer: Any) -> Marks:
        for task in self._tasks.values():
            task.set_fewshot_seed(_SEED)
        devices = [model.device] if model.device.type == "cuda" else []
        with code_execution(self._allow_code), torch.random.fork_rng(devices):
            torch.manual_seed(_SEED)
            # The harness gives the tokenizer a padding token if it has none.
            wrapped = import_module("lm_eval.models.huggingface").HFLM(
                pretrained=model, tokenizer=copy.deepcopy(tokenizer), batch_size=_BATCH_SIZE
            )
            output = import_module("lm_eval.evaluator").evaluate(
                wrapped,
                {"tasks": self._tasks, "groups": {}},
                samples=dict(self._chosen),
                bootstrap_iters=0,
                confirm_run_unsafe_code=self._allow_code,
            )
        total, values = 0.0, []
        for key, task in self._tasks.items():
            results, samples = output["results"][key], output["samples"][key]
            score, found = _task_marks(task, self._metrics, results, samples)
            total += score * len(self._chosen[key])
            values += found
        items = sum(map(len, self._chosen.values()))
        return Marks(
            kind="harness",
            group=paper_group(self.name),
            items=items,
            score=total / items,
            chance=self._chance,
            per_item=values if len(values) == items else None,
        )


def _strings(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            yield from _strings(value.values() if isinstance(value, dict) else value)


def _task_marks(
    task: Any, preferred: tuple[str, ...], results: dict[str, Any], samples: list[dict[str, Any]]
) -> tuple[float, list[float]]:
    """Return the task's main score, and the items' scores if it is their mean."""
    reported, is_higher_better = samples[0]["metrics"], task.higher_is_better()
    metric = next(
        name
        for name in (*preferred, *reported)
        if name in reported and is_higher_better.get(name, True)
    )
    # A replica that has the answer but not the format has still recovered the ability.
    filters = [sample["filter"] for sample in samples]
    chosen = "flexible-extract" if "flexible-extract" in filters else filters[0]
    score = float(results[f"{metric},{chosen}"])
    values = [sample[metric] for sample in samples if sample["filter"] == chosen]
    numbers = [float(v) for v in values if isinstance(v, Real) or getattr(v, "ndim", None) == 0]
    is_mean = len(numbers) == len(values) and math.isclose(fmean(numbers), score, abs_tol=1e-9)
    return score, numbers if is_mean else []
