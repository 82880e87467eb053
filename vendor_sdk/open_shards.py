"""Copying the open tensors, byte for byte, into standard safetensors shards."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from semiopen.formats.manifest import SHARD_FILE
from semiopen.formats.package import INDEX_FILE
from semiopen.formats.tensor_files import DTYPE_BYTES, TensorSource, encode_header

_MAX_SHARD_BYTES = 5 * 10**9
_PIECE_BYTES = 4 << 20


def pieces(tensor: TensorSource) -> Iterator[memoryview]:
    """A tensor's bytes in order. Each piece is good only until the next is taken."""
    size = tensor.spec.nbytes
    buffer = memoryview(bytearray(min(size, _PIECE_BYTES)))
    for offset in range(0, size, _PIECE_BYTES):
        piece = buffer[: size - offset]
        tensor.read(piece, offset)
        yield piece


def write_open_shards(
    folder: Path,
    tensors: Sequence[TensorSource],
    sealed_names: Sequence[str],
    on_bytes: Callable[[int], None],
) -> dict[str, str]:
    """Write the shards and their index. Returns each shard's SHA-256, by file name."""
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
        digests[name] = _write_shard(folder / name, group, on_bytes)
        weight_map |= {tensor.spec.name: name for tensor in group}
    total = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")
    return digests


def _write_shard(path: Path, tensors: list[TensorSource], on_bytes: Callable[[int], None]) -> str:
    # Widest first, so that every tensor is aligned when the file is mapped.
    ordered = sorted(tensors, key=lambda tensor: -DTYPE_BYTES[tensor.spec.dtype])
    header = encode_header((tensor.spec for tensor in ordered), {"format": "pt"})
    digest = hashlib.sha256(header)
    with path.open("xb") as file:
        file.write(header)
        for tensor in ordered:
            for piece in pieces(tensor):
                file.write(piece)
                digest.update(piece)
                on_bytes(len(piece))
    return digest.hexdigest()
