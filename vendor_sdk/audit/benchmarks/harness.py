"""Finds and loads tasks of lm-evaluation-harness, so that a bad one fails before any training."""

import difflib
import functools
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.audit.benchmarks import squad
from semiopen.vendor_sdk.audit.benchmarks.benchmark import Benchmark, unused_name
from semiopen.vendor_sdk.audit.benchmarks.harness_task import HarnessBenchmark, code_execution
from semiopen.vendor_sdk.audit.benchmarks.paper import PAPER_TASKS
from semiopen.vendor_sdk.compat.lm_eval import add_task_file, definition, read_task_file


def harness_benchmarks(
    tasks: Sequence[str], max_items: int | None, allow_code: bool
) -> list[Benchmark]:
    """Load harness names, task files or "paper". A group of tasks makes one benchmark."""
    expanded = (name for task in tasks for name in (PAPER_TASKS if task == "paper" else [task]))
    specs = list(dict.fromkeys(expanded))
    if not specs:
        return []
    _check_installed()
    found = {spec: _find(spec) for spec in specs}
    if not allow_code:
        # Before anything is loaded, which for these tasks already starts their code runner.
        _refuse_code([spec for spec in specs if _runs_code(*found[spec], seen=set())])
    benchmarks: dict[str, Benchmark] = {}
    for spec, (manager, name) in found.items():
        try:
            with code_execution(allow_code):
                leaves = manager.load([name])["tasks"]
            if not allow_code and any(getattr(t, "UNSAFE_CODE", False) for t in leaves.values()):
                _refuse_code([spec])
            for task in leaves.values():
                if "paper" in tasks and spec in PAPER_TASKS:
                    task.set_config("num_fewshot", PAPER_TASKS[spec].shots)
                if squad.is_squad(task):
                    squad.keep_answerable(task)
            rows: dict[str, str | None] = {name: None}
            if leaves and all(map(squad.is_squad, leaves.values())):
                rows = {f"{name} ({metric})": metric for metric in squad.METRICS}
            for row, metric in rows.items():
                row = unused_name(row, benchmarks)
                benchmarks[row] = HarnessBenchmark(row, leaves, max_items, allow_code, metric)
        except SemiOpenError:
            raise
        except Exception as error:  # The harness, datasets and a task's own code share no base.
            cause = str(error).strip().partition("\n")[0][:300]
            raise SemiOpenError(
                f"The task {spec} or its data cannot be loaded ({type(error).__name__}: {cause}).",
                "Its data must be on this computer or within reach on the Hugging Face Hub. "
                "Without a network, pass benchmark files with --eval.",
            ) from error
    return list(benchmarks.values())


def _check_installed() -> None:
    try:
        import_module("lm_eval.tasks")
        import_module("accelerate")
    except ImportError as error:
        raise SemiOpenError(
            "--task needs lm-evaluation-harness, which is not installed.",
            "Run `pip install 'semiopen[lm-eval]'`.",
        ) from error


def _find(spec: str) -> tuple[Any, str]:
    """Return a task manager that knows the task, and the task's name there."""
    if Path(spec).suffix in (".yaml", ".yml"):
        return _find_file(Path(spec).expanduser())
    if spec in PAPER_TASKS:
        # Indexing all of the harness's task files takes tens of seconds.
        home = Path(import_module("lm_eval.tasks").__path__[0])
        manager = _manager(home / PAPER_TASKS[spec].folder, defaults=False)
        if spec in manager.task_index:
            return manager, spec
    manager = _all_tasks()
    if spec not in manager.task_index:
        close = difflib.get_close_matches(spec, ["paper", *manager.task_index])
        raise SemiOpenError(
            f"lm-evaluation-harness has no task named {spec}.",
            f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them.",
        )
    return manager, spec


def _find_file(path: Path) -> tuple[Any, str]:
    if not path.is_file():
        raise SemiOpenError(f"The task file {path} does not exist.", "Check the path.")
    hint = "It must be valid YAML that names a `task` or a `group`."
    try:
        config = read_task_file(path)
    except Exception as error:
        raise SemiOpenError(f"{path} cannot be read as a harness task.", hint) from error
    is_group = isinstance(config.get("task"), list)
    name = config.get("group" if is_group else "task")
    if not isinstance(name, str):
        raise SemiOpenError(f"{path} cannot be read as a harness task.", hint)
    # A group's members lie beside it or come with the harness.
    manager = _manager(path.parent if is_group else None, defaults=False)
    if is_group and not all(str(member) in manager.task_index for member in config["task"]):
        manager.task_index.update(_all_tasks().task_index | manager.task_index)
    add_task_file(manager, name, path, is_group)
    return manager, name


def _manager(folder: Path | None, defaults: bool) -> Any:
    return import_module("lm_eval.tasks").TaskManager(
        include_path=folder, include_defaults=defaults
    )


@functools.cache
def _all_tasks() -> Any:
    return _manager(None, defaults=True)


def _runs_code(manager: Any, member: object, seen: set[str]) -> bool:
    """Tell whether a task is marked as unsafe, or anything that a group or tag holds."""
    if isinstance(member, str) and member in manager.task_index and member not in seen:
        seen.add(member)
        member = definition(manager, member)
    if isinstance(member, dict):
        if member.get("unsafe_code"):
            return True
        member = [member.get("group"), member.get("task")]
    return isinstance(member, list) and any(_runs_code(manager, child, seen) for child in member)


def _refuse_code(specs: list[str]) -> None:
    if specs:
        raise SemiOpenError(
            f"Scoring {' and '.join(specs)} runs code that the models write, with no sandbox.",
            "Pass --allow-code-execution on a disposable machine, or name other tasks.",
        )
