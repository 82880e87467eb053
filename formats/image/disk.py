"""The data disk: all that the host gives a VM at its start. docs/spec/guest.md specifies it.

The host may write anything to it. It is not a file system, so the guest's kernel parses none of it.
"""

import hashlib
import os
import shutil
import struct
from typing import Annotated, BinaryIO

from pydantic import Field

from semiopen.formats.documents import Base64, Count, Document, Record
from semiopen.formats.errors import IntegrityError
from semiopen.formats.wire.connection_file import MAX_TOKEN_LENGTH, MIN_TOKEN_LENGTH

_MAGIC = b"semiopen"
_PREFIX = struct.Struct(">8sQ32s")  # The magic, and the header's length and SHA-256.
_MAX_HEADER_BYTES = 48 << 20  # Holds the largest manifest, signature and licence, in base64.
_BLOCK_BYTES = 4096
_PIECE_BYTES = 4 << 20


class Cargo(Record):
    """What an enclave needs in order to serve. The shard itself follows the header."""

    manifest: Base64
    signature: Base64
    shard_bytes: Count
    license: Base64 = Field(repr=False)
    access_token: Annotated[
        str, Field(min_length=MIN_TOKEN_LENGTH, max_length=MAX_TOKEN_LENGTH, repr=False)
    ]
    is_air_gapped: bool


class DiskHeader(Document):
    FORMAT = "semiopen.disk"

    cargo: Cargo | None  # With none, the guest only describes its machine.


def write_disk(disk: BinaryIO, header: DiskHeader, shard: BinaryIO | None = None) -> None:
    text = header.to_bytes()
    disk.write(_PREFIX.pack(_MAGIC, len(text), hashlib.sha256(text).digest()) + text)
    if shard is not None:
        shutil.copyfileobj(shard, disk, _PIECE_BYTES)
    disk.write(bytes(-disk.tell() % _BLOCK_BYTES))


def read_header(disk: BinaryIO) -> DiskHeader:
    magic, length, digest = _PREFIX.unpack(_read(disk, _PREFIX.size))
    if magic != _MAGIC:
        raise _damaged("it does not begin as one of semiopen's")
    if length > _MAX_HEADER_BYTES:
        raise _damaged(f"its header is past the limit of {_MAX_HEADER_BYTES:,} bytes")
    text = _read(disk, length)
    if hashlib.sha256(text).digest() != digest:
        raise _damaged("its header does not match its checksum")
    return DiskHeader.parse(text, "The data disk's header")


def copy_shard(disk: BinaryIO, cargo: Cargo, sha256: str, copy: BinaryIO) -> None:
    """After `read_header`. Each byte is read once, since the host could change it afterwards."""
    digest = hashlib.sha256()
    for start in range(0, cargo.shard_bytes, _PIECE_BYTES):
        piece = _read(disk, min(_PIECE_BYTES, cargo.shard_bytes - start))
        digest.update(piece)
        copy.write(piece)
    if digest.hexdigest() != sha256:
        raise _damaged("its sealed shard is not the one that the vendor signed")


def _read(disk: BinaryIO, count: int) -> bytes:
    try:
        data = disk.read(count)
    except OSError as error:
        raise _damaged(f"reading it failed with '{os.strerror(error.errno or 0)}'") from None
    if len(data) < count:
        raise _damaged("it ends too soon")
    return data


def _damaged(how: str) -> IntegrityError:
    return IntegrityError(
        f"The data disk is damaged: {how}.",
        "`semiopen enclave launch` makes it anew each time. If this recurs, check the host's disk.",
    )
