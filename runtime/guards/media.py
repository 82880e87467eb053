"""Refusing images, video and sound, which a text model would otherwise pass over in silence."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch

from semiopen.formats.errors import SealedError

_MEDIA = re.compile(
    r"(.*_)?(pixel|image|video|audio|vision)s?(_.*)?|input_(features|values).*|mm_encoder_outputs"
)


def guarded_generate(stock: Any) -> dict[str, Any]:
    """What a subclass of `stock` overrides, since that would call images an unused keyword."""
    if not hasattr(stock, "generate"):
        return {}

    @functools.wraps(stock.generate)
    def generate(self: Any, *args: Any, **options: Any) -> Any:
        refuse_media(options)
        return stock.generate(self, *args, **options)

    return {"generate": generate}


def refuse_media(inputs: Mapping[str, Any]) -> None:
    """`inputs` are the keywords of a call to `forward` or `generate`."""
    for name, value in inputs.items():
        if name == "mm_token_type_ids":  # A processor gives these for plain text too, as zeros.
            is_given = value is not None and bool(torch.as_tensor(value).any())
        else:
            is_given = value is not None and _MEDIA.fullmatch(name) is not None
        if is_given:
            raise SealedError(
                f"{name} cannot be used: images and sound would enter the seal as vectors of the "
                "caller's choosing, and the sealed layers take only token ids.",
                "A package is text only. Make its inputs with the tokenizer.",
            )
