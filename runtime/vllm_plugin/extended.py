"""vLLM's own worker and scheduler with our additions, under names that any process can import.

Which classes vLLM uses depends on the hardware and the options, so each name holds its base's.
"""

import importlib
import pkgutil
from typing import Literal

_ADDITIONS = {"worker": "SealedWorker", "scheduler": "SealedScheduler"}


def extended(part: Literal["worker", "scheduler"], base: str) -> str:
    return f"{__name__}.{part}:{base.replace('.', '/')}"


def __getattr__(name: str) -> type:
    part, _, path = name.partition(":")
    if part not in _ADDITIONS or not path:
        raise AttributeError(name)
    # The base comes first, since a CPU's worker patches what is imported after it.
    base = pkgutil.resolve_name(path.replace("/", "."))
    additions = getattr(importlib.import_module(f"{__package__}.{part}"), _ADDITIONS[part])
    return type(base.__name__, (additions, base), {})
