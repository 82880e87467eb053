"""An image cannot be upgraded, so every later launcher must read and write just these bytes."""

import hashlib
import io

import pytest

from semiopen.formats.image.channel import GuestMessage, HostMessage, as_line, read_message
from semiopen.formats.image.description import ImageDescription
from semiopen.formats.image.disk import Cargo, DiskHeader, copy_shard, read_header, write_disk
from support.paths import TESTS

SAMPLES = TESTS / "vectors/image-v1"


def test_the_description():
    description = ImageDescription.parse((SAMPLES / "image.json").read_bytes(), "It")
    assert (description.engine, description.hashes_table.address) == ("onnx", 0x810C00)
    assert description.to_bytes(indent=1) == (SAMPLES / "image.json").read_bytes()


def test_the_disk():
    cargo = Cargo(
        manifest=b"manifest",
        signature=b"signature",
        shard_bytes=5,
        license=b"licence",
        access_token="t" * 32,
        is_air_gapped=True,
    )
    written, shard = io.BytesIO(), io.BytesIO()
    write_disk(written, DiskHeader(cargo=cargo), io.BytesIO(b"shard"))
    assert written.getvalue() == (SAMPLES / "disk").read_bytes()
    with (SAMPLES / "disk").open("rb") as disk:
        assert read_header(disk).cargo == cargo
        copy_shard(disk, cargo, hashlib.sha256(b"shard").hexdigest(), shard)
    assert shard.getvalue() == b"shard"


@pytest.mark.parametrize(
    ("name", "kind", "kinds"),
    [
        ("guest", GuestMessage, "started challenge exchange ready report ended"),
        ("host", HostMessage, "reply reply stop"),
    ],
)
def test_the_channel(name, kind, kinds):
    with (SAMPLES / f"{name}.jsonl").open("rb") as channel:
        messages = list(iter(lambda: read_message(channel, kind), None))
    assert [message.kind for message in messages] == kinds.split()
    assert b"".join(map(as_line, messages)) == (SAMPLES / f"{name}.jsonl").read_bytes()
