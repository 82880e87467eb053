"""Keeping a bare model stitched when its `forward` is called directly."""

import threading
from functools import wraps
from typing import Any


class _Calls(threading.local):
    model: Any = None


_being_called = _Calls()


def always_hooked(stock: Any) -> dict[str, Any]:
    """Methods for a bare model, whose own hooks stitch and guard it.

    PEFT and others call a model's `forward` directly, which would pass those hooks by.
    """

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer, _being_called.model = _being_called.model, self
        try:
            return stock.__call__(self, *args, **kwargs)
        finally:
            _being_called.model = outer

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = stock.forward if _being_called.model is self else call
        return run(self, *args, **kwargs)

    return {"__call__": call, "forward": forward}
