"""The sealed shard: AES-256-GCM chunks in a safetensors file, as in docs/spec/formats.md."""

import hashlib
import itertools
import os
import secrets
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from semiopen.formats.documents import Document, RandomId
from semiopen.formats.errors import FormatError, IntegrityError
from semiopen.formats.files import open_regular, read_at, write_at
from semiopen.formats.package.tensor_files import (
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
_MAX_READING_THREADS = 3  # Enough to keep the hash fed.
_HUGE_PAGE_BYTES = 2 << 20
# Threads that took neighbouring chunks would fault on one huge page, and each zero a copy of it.
_RUN_CHUNKS = 8


class _TensorList(Document):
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
    with path.open("xb", buffering=0) as file:
        shard = _Writer(file.fileno(), [each.spec for each in tensors], package_id, seal_id, key)

        def encrypt(chunks: Iterator[_Chunk]) -> None:
            plain_buffer, sealed_buffer = _allocate(_CHUNK_BYTES), _allocate_sealed_chunk()
            for chunk in chunks:
                plain = plain_buffer[: chunk.plain_bytes]
                tensors[chunk.tensor].read(plain, chunk.plain_offset)
                shard.write(chunk, plain, sealed_buffer)

        _in_threads(encrypt, shard.chunks())
    return shard.seal


def seal_again(path: Path, old: Seal, sha256: str, new_path: Path) -> Seal:
    """Copy a shard under a new key. Each thread holds one chunk in the clear, in memory.

    If this raises, the new key is lost, and so the new file is of no use to anyone.
    """
    with open_regular(path) as file, new_path.open("xb", buffering=0) as new_file:
        shard = _Reader(file.fileno(), old, path.name)
        seal_id, key = secrets.token_hex(16), secrets.token_bytes(32)
        new = _Writer(new_file.fileno(), shard.specs, old.package_id, seal_id, key)
        places = {chunk.nonce: chunk for chunk in new.chunks()}

        def copy(chunk: _Chunk, sealed: memoryview) -> None:
            plain = _allocate(chunk.plain_bytes)
            shard.decrypt(chunk, sealed, plain)
            new.write(places[chunk.nonce], plain, _allocate_sealed_chunk())

        shard.read_all(copy, sha256)
    return new.seal


def unseal(path: Path, seal: Seal, sha256: str) -> dict[str, PlainTensor]:
    """Decrypt a whole shard. Each byte is read once, and nothing is returned unless all pass.

    `sha256` is the signed digest of the file. The tags alone would pass whatever anyone who holds
    the content key has encrypted.
    """
    with open_regular(path) as file:
        shard = _Reader(file.fileno(), seal, path.name)
        # The sizes are signed and add up to the file's own, which bounds these allocations.
        outputs = [_allocate(spec.nbytes) for spec in shard.specs]

        def place(chunk: _Chunk, sealed: memoryview) -> None:
            output = outputs[chunk.tensor][chunk.plain_offset :]
            shard.decrypt(chunk, sealed, output[: chunk.plain_bytes])

        shard.read_all(place, sha256)
    return {s.name: PlainTensor(s, data) for s, data in zip(shard.specs, outputs, strict=True)}


def authenticate(
    path: Path, seal: Seal, sha256: str, expected: Sequence[TensorSource] | None = None
) -> None:
    """Raise unless `unseal` would succeed, and give `expected`, without the memory to hold it."""
    differs = IntegrityError(f"{path.name} does not hold what was sealed.", "Pack it again.")
    with open_regular(path) as file:
        shard = _Reader(file.fileno(), seal, path.name)
        if expected is not None and shard.specs != [tensor.spec for tensor in expected]:
            raise differs

        def check(chunk: _Chunk, sealed: memoryview) -> None:
            plain = bytearray(chunk.plain_bytes)
            shard.decrypt(chunk, sealed, memoryview(plain))
            if expected is not None:
                source = bytearray(chunk.plain_bytes)
                expected[chunk.tensor].read(memoryview(source), chunk.plain_offset)
                if plain != source:
                    raise differs

        shard.read_all(check, sha256)


class _Writer:
    def __init__(
        self, descriptor: int, specs: list[TensorSpec], package_id: str, seal_id: str, key: bytes
    ) -> None:
        contents = _TensorList(package_id=package_id, seal_id=seal_id, tensors=specs)
        metadata = {"format": "pt", "semiopen": contents.to_bytes().decode()}
        self._header = encode_header(map(_ciphertext_spec, specs), metadata)
        self._descriptor, self._specs = descriptor, specs
        self.seal = Seal(package_id, seal_id, hashlib.sha256(self._header).hexdigest(), key)
        write_at(descriptor, memoryview(self._header), 0)

    def chunks(self) -> Iterator[_Chunk]:
        return _chunks(self._header, self._specs)

    def write(self, chunk: _Chunk, plain: memoryview, scratch: memoryview) -> None:
        """Safe across threads."""
        sealed = scratch[: chunk.plain_bytes + _TAG_BYTES]
        AESGCM(self.seal.key).encrypt_into(chunk.nonce, plain, chunk.associated_data, sealed)
        write_at(self._descriptor, sealed, chunk.file_offset)


class _Reader:
    def __init__(self, descriptor: int, seal: Seal, what: str) -> None:
        self._descriptor, self._key, self._what = descriptor, seal.key, what
        self._header = read_header_bytes(descriptor, what)
        self.specs = _checked_specs(self._header, os.fstat(descriptor).st_size, seal, what)

    def read_all(self, use: Callable[[_Chunk, memoryview], None], sha256: str) -> None:
        """Give each chunk's ciphertext to `use` in other threads, and hash those very buffers.

        SHA-256 takes its input in order and is the slower part, so this thread does nothing else.
        """

        def read(run: list[_Chunk], buffers: list[memoryview]) -> list[memoryview]:
            filled = [b[: c.plain_bytes + _TAG_BYTES] for c, b in zip(run, buffers, strict=False)]
            for chunk, sealed in zip(run, filled, strict=True):
                read_at(self._descriptor, sealed, chunk.file_offset, self._what)
                use(chunk, sealed)
            return filled

        chunks, digest = _chunks(self._header, self.specs), hashlib.sha256(self._header)
        runs = iter(lambda: list(itertools.islice(chunks, _RUN_CHUNKS)), [])
        threads = min(_MAX_READING_THREADS, os.cpu_count() or 1)
        # One set more than can be in flight, so that a set is hashed before it is filled again.
        sets = [[_allocate_sealed_chunk() for _ in range(_RUN_CHUNKS)] for _ in range(threads + 1)]
        with ThreadPoolExecutor(threads) as pool:
            reading = (pool.submit(read, *each) for each in zip(runs, itertools.cycle(sets)))
            pending = deque(itertools.islice(reading, threads))
            while pending:
                filled = pending.popleft().result()
                pending.extend(itertools.islice(reading, 1))
                for sealed in filled:
                    digest.update(sealed)
        if digest.hexdigest() != sha256:
            raise IntegrityError(
                f"{self._what} was changed after it was signed.", "Fetch the package again."
            )

    def decrypt(self, chunk: _Chunk, sealed: memoryview, plain: memoryview) -> None:
        try:
            AESGCM(self._key).decrypt_into(chunk.nonce, sealed, chunk.associated_data, plain)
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
    contents = _TensorList.parse(parsed.metadata.get("semiopen", "").encode(), what)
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
