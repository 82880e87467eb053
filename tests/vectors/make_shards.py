"""Writes tests/vectors/shard-v1. Released vectors never change: a new format gets a new folder."""

import hashlib
import json
from pathlib import Path

from semiopen.formats.package.shard import _seal
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec

KEY = bytes(range(32))
PACKAGE_ID, SEAL_ID = "11" * 16, "22" * 16
TENSORS = {
    "layers.0.a": ("F32", [2, 2], bytes(range(16))),
    "layers.0.b": ("BF16", [8], bytes(range(16, 32))),
    "layers.0.empty": ("F16", [0, 3], b""),
    "layers.0.scalar": ("I64", [], bytes(range(8))),
}


def seal_vector(path, seal_id=SEAL_ID):
    sources = [
        TensorSource.from_bytes(TensorSpec(name=name, dtype=dtype, shape=shape), data)
        for name, (dtype, shape, data) in TENSORS.items()
    ]
    _seal(path, sources, PACKAGE_ID, seal_id, KEY)
    return path.read_bytes()


def split(shard):
    end = 8 + int.from_bytes(shard[:8], "little")
    return shard[:end], shard[end:]


def main():
    folder = Path(__file__).parent / "shard-v1"
    folder.mkdir()
    good = seal_vector(folder / "good.bin")
    other = seal_vector(folder / "other-seal.bin", "33" * 16)
    header, body = split(good)

    def edited(old, new):
        assert old in header
        text = header[8:].replace(old, new, 1)
        return len(text).to_bytes(8, "little") + text + body

    # Each with the error it must raise, and whether the manifest names its header, as it would
    # if the signer had made the change.
    cases = {
        "good": (good, None, False),
        "flipped-ciphertext": (header + bytes([body[0] ^ 1]) + body[1:], "IntegrityError", False),
        "flipped-tag": (good[:-1] + bytes([good[-1] ^ 128]), "IntegrityError", False),
        "swapped-tensors": (header + body[32:64] + body[:32] + body[64:], "IntegrityError", False),
        "other-seal": (other, "IntegrityError", True),
        "other-seal-body": (header + split(other)[1], "IntegrityError", False),
        "truncated": (good[:-1], "FormatError", False),
        "appended": (good + b"\0", "FormatError", False),
        "huge-header-length": (b"\xff" * 8 + good[8:], "FormatError", False),
        "unnamed-header": (edited(b"F32", b"I32"), "IntegrityError", False),
        "changed-dtype": (edited(b"F32", b"I32"), "IntegrityError", True),
        "changed-shape": (edited(b"[2,2]", b"[4,1]"), "IntegrityError", True),
        "huge-shape": (edited(b"[2,2]", b"[4000000000,4000000000]"), "FormatError", True),
        "repeated-key": (edited(b'"layers.0.b":', b'"layers.0.a":'), "FormatError", True),
        "overlap": (edited(b"[32,64]", b"[31,63]"), "FormatError", True),
        "newer-version": (edited(b'version\\":1', b'version\\":2'), "NewerFormatError", True),
    }
    index = {
        "key": KEY.hex(),
        "package_id": PACKAGE_ID,
        "seal_id": SEAL_ID,
        "tensors": {n: [dtype, shape, data.hex()] for n, (dtype, shape, data) in TENSORS.items()},
        "cases": {},
    }
    for name, (data, error, named) in cases.items():
        (folder / f"{name}.bin").write_bytes(data)
        digest = hashlib.sha256(split(data if named else good)[0]).hexdigest()
        index["cases"][name] = {"header_sha256": digest, "error": error}
    (folder / "index.json").write_text(json.dumps(index, indent=1) + "\n")


if __name__ == "__main__":
    main()
