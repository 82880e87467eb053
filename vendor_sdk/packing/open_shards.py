"""Copying the open tensors, byte for byte, into standard safetensors shards."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import write_index
from semiopen.formats.package.tensor_files import DTYPE_BYTES, TensorSource, encode_header

_MAX_SHARD_BYTES = 5 * 10**9
_PIECES_IN_FLIGHT = 8


def write_open_shards(
    folder: Path,
    tensors: Sequence[TensorSource],
    sealed_names: Sequence[str],
    hashes: dict[str, str],
    on_bytes: Callable[[int], None],
) -> dict[str, str]:
    """Write the shards and their index, reading each byte once. Returns each shard's SHA-256.

    `hashes` gains that of each tensor that it lacks.
    """
    groups: list[list[TensorSource]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.spec.nbytes > _MAX_SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.spec.nbytes

    digests = {}
    weight_map = dict.fromkeys(sealed_names, SHARD_FILE)
    for number, group in enumerate(groups, 1):
        # Numbered even when alone: stock loaders prefer a model.safetensors to the index.
        name = f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        digests[name] = _write_shard(folder / name, group, hashes, on_bytes)
        weight_map |= {tensor.spec.name: name for tensor in group}
    total = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    write_index(folder, weight_map, total)
    return digests


def _write_shard(
    path: Path, tensors: list[TensorSource], hashes: dict[str, str], on_bytes: Callable[[int], None]
) -> str:
    # Widest first, so that every tensor is aligned when the file is mapped.
    ordered = sorted(tensors, key=lambda tensor: -DTYPE_BYTES[tensor.spec.dtype])
    header = encode_header((tensor.spec for tensor in ordered), {"format": "pt"})
    whole = hashlib.sha256(header)
    each = {t.spec.name: hashlib.sha256() for t in ordered if t.spec.name not in hashes}

    def hash_piece(name: str, piece: memoryview) -> None:
        whole.update(piece)
        if name in each:
            each[name].update(piece)

    hashing: deque[Future[None]] = deque()
    # One thread, so that the pieces are hashed in order while the next are being copied.
    with path.open("xb") as file, ThreadPoolExecutor(1) as hasher:
        file.write(header)
        for tensor in ordered:
            for piece in tensor.pieces():
                hashing.append(hasher.submit(hash_piece, tensor.spec.name, piece))
                file.write(piece)
                on_bytes(len(piece))
                if len(hashing) > _PIECES_IN_FLIGHT:
                    hashing.popleft().result()
            if hasattr(os, "posix_fadvise"):
                # Sets the disk to work now, not at the final sync, and spares the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for future in hashing:
        future.result()
    hashes |= {name: digest.hexdigest() for name, digest in each.items()}
    return whole.hexdigest()
