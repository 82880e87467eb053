"""The sealed shard: AES-256-GCM chunks inside a safetensors file. docs/formats.md specifies it."""

import hashlib
import itertools
import os
import secrets
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from semiopen.formats.documents import Document, RandomId
from semiopen.formats.errors import FormatError, IntegrityError
from semiopen.formats.files import open_regular, read_at, write_at
from semiopen.formats.tensor_files import (
    TensorSource,
    TensorSpec,
    encode_header,
    parse_header,
    read_header_bytes,
)

RESERVED_PREFIX = "__semiopen__."
CONFIG_ENTRY = RESERVED_PREFIX + "config"
STEM_PREFIX = RESERVED_PREFIX + "stem."

_CHUNK_BYTES = 1 << 20
_TAG_BYTES = 16
_MAX_THREADS = 8
_HUGE_PAGE_BYTES = 2 << 20
# Threads that took neighbouring chunks would fault on one huge page, and each zero a copy of it.
_RUN_CHUNKS = 8


class _Contents(Document):
    FORMAT = "semiopen.shard"

    package_id: RandomId
    seal_id: RandomId
    tensors: list[TensorSpec]


@dataclass(frozen=True)
class Seal:
    """All that is needed to open one shard."""

    package_id: str
    seal_id: str
    header_sha256: str
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class PlainTensor:
    spec: TensorSpec
    data: memoryview = field(repr=False)


@dataclass(frozen=True)
class _Chunk:
    tensor: int
    nonce: bytes
    associated_data: bytes
    plain_offset: int  # Within its tensor.
    plain_bytes: int
    file_offset: int


def seal(path: Path, tensors: Sequence[TensorSource], package_id: str) -> Seal:
    """Encrypt `tensors` into a new file.

    The key is drawn here and cannot be passed in, so no nonce can ever repeat under it.
    """
    return _seal(path, tensors, package_id, secrets.token_hex(16), secrets.token_bytes(32))


def _seal(
    path: Path, tensors: Sequence[TensorSource], package_id: str, seal_id: str, key: bytes
) -> Seal:
    specs = [tensor.spec for tensor in tensors]
    contents = _Contents(package_id=package_id, seal_id=seal_id, tensors=specs)
    header = encode_header(
        map(_ciphertext_spec, specs), {"format": "pt", "semiopen": contents.to_bytes().decode()}
    )
    with path.open("xb", buffering=0) as file:
        write_at(file.fileno(), memoryview(header), 0)

        def encrypt(chunks: Iterator[_Chunk]) -> None:
            cipher = AESGCM(key)
            plain_buffer, sealed_buffer = _allocate(_CHUNK_BYTES), _allocate_sealed_chunk()
            for chunk in chunks:
                plain = plain_buffer[: chunk.plain_bytes]
                sealed = sealed_buffer[: chunk.plain_bytes + _TAG_BYTES]
                tensors[chunk.tensor].read(plain, chunk.plain_offset)
                cipher.encrypt_into(chunk.nonce, plain, chunk.associated_data, sealed)
                write_at(file.fileno(), sealed, chunk.file_offset)

        _in_threads(encrypt, _chunks(header, specs))
    return Seal(package_id, seal_id, hashlib.sha256(header).hexdigest(), key)


def seal_again(path: Path, old: Seal, new_path: Path) -> Seal:
    """Copy a shard under a new key. Each thread holds one chunk in the clear, in memory."""
    with open_regular(path) as file:
        shard = _Reader(file.fileno(), old, path.name)
        places = {(chunk.tensor, chunk.plain_offset): chunk for chunk in shard.chunks()}

        def read(tensor: int, into: memoryview, offset: int) -> None:
            shard.decrypt([places[tensor, offset]], lambda _: into)  # `seal` reads whole chunks.

        tensors = [TensorSource(spec, partial(read, n)) for n, spec in enumerate(shard.specs)]
        return seal(new_path, tensors, old.package_id)


def unseal(path: Path, seal: Seal) -> dict[str, PlainTensor]:
    """Decrypt a whole shard. Each byte is read once, and nothing is returned unless all pass."""
    with open_regular(path) as file:
        shard = _Reader(file.fileno(), seal, path.name)
        # The sizes are signed and add up to the file's own, which bounds these allocations.
        outputs = [_allocate(spec.nbytes) for spec in shard.specs]

        def place(chunk: _Chunk) -> memoryview:
            return outputs[chunk.tensor][chunk.plain_offset :]

        _in_threads(lambda chunks: shard.decrypt(chunks, place), shard.chunks())
    return {s.name: PlainTensor(s, data) for s, data in zip(shard.specs, outputs, strict=True)}


def authenticate(path: Path, seal: Seal) -> None:
    """Raise unless `unseal` would succeed, without the memory to hold the result."""
    with open_regular(path) as file:
        shard = _Reader(file.fileno(), seal, path.name)

        def discard(chunks: Iterator[_Chunk]) -> None:
            scratch = _allocate(_CHUNK_BYTES)
            shard.decrypt(chunks, lambda _: scratch)

        _in_threads(discard, shard.chunks())


class _Reader:
    def __init__(self, descriptor: int, seal: Seal, what: str) -> None:
        self._descriptor, self._key, self._what = descriptor, seal.key, what
        self._header = read_header_bytes(descriptor, what)
        self.specs = _checked_specs(self._header, os.fstat(descriptor).st_size, seal, what)

    def chunks(self) -> Iterator[_Chunk]:
        return _chunks(self._header, self.specs)

    def decrypt(self, chunks: Iterable[_Chunk], place: Callable[[_Chunk], memoryview]) -> None:
        """Each chunk into the start of its `place`. Safe across threads."""
        cipher, sealed_buffer = AESGCM(self._key), _allocate_sealed_chunk()
        for chunk in chunks:
            sealed = sealed_buffer[: chunk.plain_bytes + _TAG_BYTES]
            plain = place(chunk)[: chunk.plain_bytes]
            read_at(self._descriptor, sealed, chunk.file_offset, self._what)
            try:
                cipher.decrypt_into(chunk.nonce, sealed, chunk.associated_data, plain)
            except InvalidTag:
                raise IntegrityError(
                    f"{self._what} failed authentication: it was changed, or the key is wrong.",
                    "Fetch the package again.",
                ) from None


def _checked_specs(header: bytes, file_size: int, seal: Seal, what: str) -> list[TensorSpec]:
    if hashlib.sha256(header).hexdigest() != seal.header_sha256:
        raise IntegrityError(
            f"The header of {what} is not the one that the manifest names.",
            "Fetch the package again.",
        )
    parsed = parse_header(header, file_size, what)
    contents = _Contents.parse(parsed.metadata.get("semiopen", "").encode(), what)
    if (contents.package_id, contents.seal_id) != (seal.package_id, seal.seal_id):
        raise IntegrityError(f"{what} belongs to another package or seal.")
    if any(spec.nbytes > file_size for spec in contents.tensors) or [
        spec for spec, _ in parsed.tensors
    ] != [_ciphertext_spec(spec) for spec in contents.tensors]:
        raise FormatError(f"The ciphertext in {what} does not fit its list of tensors.")
    return contents.tensors


def _chunk_count(spec: TensorSpec) -> int:
    # An empty tensor gets one empty chunk, so that it too has a tag.
    return max(1, -(-spec.nbytes // _CHUNK_BYTES))


def _ciphertext_spec(spec: TensorSpec) -> TensorSpec:
    size = spec.nbytes + _chunk_count(spec) * _TAG_BYTES
    return TensorSpec(name=spec.name, dtype="U8", shape=[size])


def _chunks(header: bytes, specs: Sequence[TensorSpec]) -> Iterator[_Chunk]:
    # The header holds both ids and every name, dtype and shape, so its digest binds them all.
    context = b"semiopen.shard.v1" + hashlib.sha256(header).digest()
    file_offset = len(header)
    for tensor, spec in enumerate(specs):
        nbytes, count = spec.nbytes, _chunk_count(spec)
        for index in range(count):
            nonce = struct.pack(">IQ", tensor, index)
            start = index * _CHUNK_BYTES
            size = min(_CHUNK_BYTES, nbytes - start)
            is_last = bytes([index == count - 1])
            yield _Chunk(tensor, nonce, context + nonce + is_last, start, size, file_offset)
            file_offset += size + _TAG_BYTES


def _allocate(size: int) -> memoryview:
    # Unlike bytearray, numpy neither zeroes the pages first nor forgoes huge pages.
    if size < 2 * _HUGE_PAGE_BYTES:
        return np.empty(size, np.uint8).data
    # Aligned, or both ends would be faulted in as hundreds of small pages.
    room = np.empty(size + _HUGE_PAGE_BYTES, np.uint8)
    return room[-room.ctypes.data % _HUGE_PAGE_BYTES :][:size].data


def _allocate_sealed_chunk() -> memoryview:
    return _allocate(_CHUNK_BYTES + _TAG_BYTES)


def _in_threads(work: Callable[[Iterator[_Chunk]], None], chunks: Iterator[_Chunk]) -> None:
    """Share `chunks` out among threads, stopping them all at the first error or interrupt."""
    lock, stopped = threading.Lock(), threading.Event()

    def take() -> list[_Chunk]:
        with lock:
            return list(itertools.islice(chunks, _RUN_CHUNKS))

    def run() -> None:
        try:
            share = itertools.chain.from_iterable(iter(take, []))
            work(itertools.takewhile(lambda _: not stopped.is_set(), share))
        except BaseException:
            stopped.set()
            raise

    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in [pool.submit(run) for _ in range(threads)]:
                future.result()
        finally:
            stopped.set()
