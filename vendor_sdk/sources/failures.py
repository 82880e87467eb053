"""Turning a failure inside a library's code into a refusal with its reason."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig

from semiopen.formats.errors import SemiOpenError
from semiopen.runtime.architecture.stack import unsupported


@contextmanager
def refusing_failures(config: PreTrainedConfig, reason: str, *hint: str) -> Iterator[None]:
    """Report a failure inside an architecture's own code as the reason to refuse it."""
    try:
        yield
    except (SemiOpenError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        words = str(error).strip().partition("\n")[0][:160]
        raise unsupported(
            config.model_type, f"{reason} ({type(error).__name__}: {words})", *hint
        ) from error
