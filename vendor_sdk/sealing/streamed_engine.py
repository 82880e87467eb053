"""The enclave's torch engine for checks, with one sealed layer in memory at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine


class _Unread:
    def __init__(self, source: TensorSource) -> None:
        self.spec, self._source = source.spec, source

    @property
    def data(self) -> memoryview:
        return self._source.whole()


class StreamedEngine(TorchEngine):
    def __init__(self, entries: Iterable[TensorSource], depth: int) -> None:
        super().__init__({each.spec.name: _Unread(each) for each in entries}, depth)

    def _load(self, skeleton: Skeleton) -> set[str]:
        def run(names: list[str], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loaded = skeleton.load(names, self._read)
            try:
                return forward(*args, **kwargs)
            finally:
                skeleton.unload(loaded)

        parts, filled = defaultdict(list), set()
        for name in self._weights:
            parts[skeleton.stack.layer_of(skeleton.keys.target(name) or name)].append(name)
        for index, names in parts.items():
            loaded = skeleton.load(names, self._read)
            filled |= loaded
            if index is not None:
                skeleton.unload(loaded)
                layer = skeleton.stack.layers[index]
                layer.forward = functools.partial(run, names, layer.forward)
        return filled
