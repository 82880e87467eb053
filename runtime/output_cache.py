"""Remembering the sealed layers' outputs, so that later epochs need no enclave.

Entries are single sequences without their trailing padding, since each epoch batches anew.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.frames import DTYPE_BYTES, Dtype
from semiopen.runtime.client import Boundary
from semiopen.runtime.enclave.engine import Tokens
from semiopen.runtime.enclave.torch_engine.anatomy import rotary_depends_on_length
from semiopen.runtime.output_stores import FolderStore, MemoryStore

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B", re.IGNORECASE)


class Store(Protocol):
    def get(self, keys: list[bytes]) -> dict[bytes, bytes]: ...

    def put(self, entries: Mapping[bytes, bytes]) -> None: ...


def open_store(size: int | str | None, folder: StrPath | None) -> Store | None:
    if size is None:
        if folder is not None:
            raise SemiOpenError("output_cache_dir needs a size.", 'Add output_cache="2GB".')
        return None
    max_bytes = _byte_count(size)
    if folder is None:
        return MemoryStore(max_bytes)
    return FolderStore(user_path(folder).absolute(), max_bytes)


def _byte_count(size: int | str) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, is_binary = match.groups()
        power = " KMGT".index((prefix or " ").upper())
        size = int(float(number) * (1024 if is_binary else 1000) ** power)
    if type(size) is not int or size < 1:
        raise SemiOpenError(
            f"output_cache must be a size, and {size!r} is not.", 'Give bytes, or text like "2GB".'
        )
    return size


class OutputCache:
    def __init__(self, store: Store, manifest_sha256: str, config: Any) -> None:
        self._store = store
        self._manifest_sha256 = manifest_sha256
        self._depends_on_length = rotary_depends_on_length(config)

    def step(self, boundary: Boundary, tokens: Tokens, dtype: Dtype, width: int) -> bytearray:
        """As a step with no past, but with zeros at trailing padding, whether found or not."""
        batch, length = tokens.ids.shape
        token_bytes = width * DTYPE_BYTES[dtype]
        ends = [length] * batch
        if tokens.attended is not None:
            ends = (length - tokens.attended[:, ::-1].argmax(axis=1)).tolist()
        keys = [self._key(tokens, row, end, dtype) for row, end in enumerate(ends)]
        found = self._store.get(keys)
        missing = [
            r for r, key in enumerate(keys) if len(found.get(key, b"")) != ends[r] * token_bytes
        ]
        if missing and self._depends_on_length:
            missing = list(range(batch))
        if missing:
            arrays = (tokens.positions, tokens.attended)
            rest: Any = [None if array is None else array[missing] for array in arrays]
            output, _ = boundary.step(Tokens(tokens.ids[missing], *rest), dtype, width, None, False)
            rows = np.frombuffer(output, np.uint8).reshape(len(missing), -1)
            new = {
                keys[row]: values[: ends[row] * token_bytes].tobytes()
                for row, values in zip(missing, rows, strict=True)
            }
            self._store.put(new)
            found |= new
        return bytearray().join(found[key].ljust(length * token_bytes, b"\0") for key in keys)

    def _key(self, tokens: Tokens, row: int, end: int, dtype: Dtype) -> bytes:
        positions, attended = tokens.positions, tokens.attended
        # Packed sequences are kept apart only in a call that has no mask.
        is_packed = positions is not None and attended is None and is_restarting(positions[row])
        reach = 0
        if self._depends_on_length:
            reach = tokens.ids.shape[1] if positions is None else int(positions.max()) + 1
        head = (self._manifest_sha256, dtype, end, positions is None, is_packed, reach)
        digest = hashlib.sha256(repr(head).encode())
        digest.update(tokens.ids[row, :end].tobytes())
        digest.update(b"\1" * end if attended is None else attended[row, :end].tobytes())
        if positions is not None:
            digest.update(positions[row, :end].tobytes())
        return digest.digest()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def is_restarting(positions: Any) -> bool:
    """Whether positions [..., length] ever fail to go up by one, as between packed sequences."""
    return bool((np.diff(positions) != 1).any())
