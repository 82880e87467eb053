"""A shard reader written from docs/spec/formats.md alone. It shares no code with semiopen."""

import base64
import hashlib
import json

from cryptography.hazmat.primitives import hpke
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


def unwrap_key(grant_payload, private_key, protocol):
    """The content key in a grant, by docs/spec/protocol.md."""
    grant = json.loads(grant_payload)
    wrapped = base64.b64decode(grant.pop("wrapped_key"))
    info = f"semiopen.grant.v{protocol}".encode() + bytes.fromhex(grant["request_sha256"])
    if protocol >= 2:
        text = json.dumps(grant, sort_keys=True).replace(" ", "")
        info += hashlib.sha256(text.encode()).digest()
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    return suite.decrypt(wrapped, private_key, info)
