"""The private names of lm-evaluation-harness, which is imported only when a task is asked for."""

from importlib import import_module
from pathlib import Path
from typing import Any


def read_task_file(path: Path) -> dict[str, Any]:
    """Read a task file and those that it includes, without importing its functions."""
    return dict(import_module("lm_eval.tasks._yaml_loader").load_yaml(path, resolve_func=False))


def add_task_file(manager: Any, name: str, path: Path, is_group: bool) -> None:
    """Make one file known to a `TaskManager`, which by itself indexes only whole folders."""
    index = import_module("lm_eval.tasks._index")
    kind = index.Kind.GROUP if is_group else index.Kind.TASK
    manager.task_index[name] = index.Entry(name, kind, path.resolve())


def definition(manager: Any, name: str) -> list[str] | dict[str, Any]:
    """Return the members of a tag, or the settings of a task or group, without loading them."""
    entry = manager.task_index[name]
    if entry.kind is import_module("lm_eval.tasks._index").Kind.TAG:
        return list(entry.tags)
    return read_task_file(entry.yaml_path) if entry.yaml_path else {}
