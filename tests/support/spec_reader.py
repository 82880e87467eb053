"""A shard reader written from docs/formats.md alone. It shares no code with semiopen."""

import hashlib
import json

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from safetensors import safe_open

SEALED_CHUNK = 2**20 + 16


def read_shard(path, key):
    with path.open("rb") as file:
        prefix = file.read(8)
        header_digest = hashlib.sha256(
            prefix + file.read(int.from_bytes(prefix, "little"))
        ).digest()
    plain = {}
    with safe_open(path, "numpy") as shard:
        for number, tensor in enumerate(json.loads(shard.metadata()["semiopen"])["tensors"]):
            sealed = shard.get_tensor(tensor["name"]).tobytes()
            data = b""
            for index, start in enumerate(range(0, len(sealed), SEALED_CHUNK)):
                chunk = sealed[start : start + SEALED_CHUNK]
                nonce = number.to_bytes(4, "big") + index.to_bytes(8, "big")
                last = b"\x01" if start + SEALED_CHUNK >= len(sealed) else b"\x00"
                aes = Cipher(algorithms.AES(key), modes.GCM(nonce, chunk[-16:])).decryptor()
                aes.authenticate_additional_data(
                    b"semiopen.shard.v1" + header_digest + nonce + last
                )
                data += aes.update(chunk[:-16]) + aes.finalize()
            plain[tensor["name"]] = (tensor["dtype"], tensor["shape"], data)
    return plain
