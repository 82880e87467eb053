"""A switch of transformers' that is no part of its documented API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_FORCE_GQA = "TRANSFORMERS_SDPA_FORCE_GQA"


@contextmanager
def unrepeated_heads() -> Iterator[None]:
    """Within this, even masked attention is given each head of keys once, and not for each query's.

    Another thread that sees the switch meanwhile still computes the same.
    """
    before = os.environ.get(_FORCE_GQA)
    os.environ[_FORCE_GQA] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_FORCE_GQA, None)
        else:
            os.environ[_FORCE_GQA] = before
