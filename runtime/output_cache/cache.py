"""Remembering the sealed layers' outputs, so that later epochs need no enclave.

Entries are single sequences without their trailing padding, since each epoch batches anew.
"""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np
from pydantic import ByteSize, TypeAdapter, ValidationError

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.wire.frames import DTYPE_BYTES, Dtype, Tokens
from semiopen.runtime.architecture.stack import rotary_depends_on_length
from semiopen.runtime.client.calls import Boundary
from semiopen.runtime.output_cache.stores import FolderStore, MemoryStore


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
    # pydantic stops at the first character that it does not know, so "1,5GB" would be one byte.
    if isinstance(size, str) and re.fullmatch(r"[\d.]+ *[a-zA-Z]*", size.strip()):
        with contextlib.suppress(ValidationError):
            size = int(TypeAdapter(ByteSize).validate_python(size))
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
        is_packed = (
            attended is None
            and positions is not None
            and bool((np.diff(positions[row]) != 1).any())
        )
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
