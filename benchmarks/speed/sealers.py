"""Three encrypted files behind one pair of verbs, from torch tensors in memory and back."""

import base64
import hashlib
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]
Secret = Any  # Whatever opens the file, as JSON.

_SHAPE = (4096, 4096)  # An attention matrix of Llama-2-7B: 32 MiB.


def weights(count: int) -> Tensors:
    """The same bytes in every process, and different ones in every tensor."""
    first = torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
    return {f"layers.{index}.weight": first.roll(index, 0) for index in range(count)}


def checksums(tensors: Tensors) -> dict[str, str]:
    return {
        name: f"{tensor.dtype} {tuple(tensor.shape)} {zlib.crc32(_bytes(tensor))}"
        for name, tensor in tensors.items()
    }


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().view(torch.uint8).numpy().reshape(-1)


def signed(sealer: object, path: Path, secret: Secret) -> Secret:
    """With the digest that `pack` would go on to sign, and against which unsealing checks."""
    if not isinstance(sealer, SemiOpen):
        return secret
    with path.open("rb") as file:
        return secret | {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}


class SemiOpen:
    def __init__(self) -> None:
        from semiopen.formats.package import shard, tensor_files

        self._shard, self._files = shard, tensor_files

    def seal(self, path: Path, tensors: Tensors) -> Secret:
        def reader(data: np.ndarray) -> Callable[[memoryview, int], None]:
            # numpy lets go of the GIL as it copies, as does the file read that `pack` has here.
            return lambda into, at: np.copyto(np.asarray(into), data[at : at + len(into)])

        sources = [
            self._files.TensorSource(
                self._files.TensorSpec(name=name, dtype="BF16", shape=list(tensor.shape)),
                reader(_bytes(tensor)),
            )
            for name, tensor in tensors.items()
        ]
        seal = self._shard.seal(path, sources, os.urandom(16).hex())
        return asdict(seal) | {"key": seal.key.hex()}

    def unseal(self, path: Path, secret: Secret) -> Tensors:
        fields = secret | {"key": bytes.fromhex(secret["key"])}
        sha256 = fields.pop("sha256")
        seal = self._shard.Seal(**fields)
        return {
            name: torch.frombuffer(plain.data, dtype=torch.bfloat16).view(plain.spec.shape)
            for name, plain in self._shard.unseal(path, seal, sha256).items()
        }


class CryptoTensors:
    def __init__(self) -> None:
        import cryptotensors.torch
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        def text(key: bytes) -> str:
            return base64.b64encode(key).decode()

        self._library, signer = cryptotensors, Ed25519PrivateKey.generate()
        self._keys = {
            "enc_key": {"kty": "oct", "alg": "aes256gcm", "kid": "e", "k": text(os.urandom(32))},
            "sign_key": {
                "kty": "okp",
                "alg": "ed25519",
                "kid": "s",
                "d": text(signer.private_bytes_raw()),
                "x": text(signer.public_key().public_bytes_raw()),
            },
        }

    def seal(self, path: Path, tensors: Tensors) -> Secret:
        self._library.torch.save_file(tensors, path, config=self._keys)
        return list(self._keys.values())

    def unseal(self, path: Path, secret: Secret) -> Tensors:
        self._library.register_direct_key_provider(keys=secret)
        return self._library.torch.load_file(path)


class Tensorizer:
    def __init__(self) -> None:
        import tensorizer

        self._library = tensorizer

    def seal(self, path: Path, tensors: Tensors) -> Secret:
        # A random key, since deriving one from a passphrase is slow by design.
        encryption = self._library.EncryptionParams.random()
        serializer = self._library.TensorSerializer(path, encryption=encryption)
        serializer.write_state_dict(tensors)
        serializer.close()
        return encryption.key.hex()

    def unseal(self, path: Path, secret: Secret) -> Tensors:
        encryption = self._library.DecryptionParams.from_key(bytes.fromhex(secret))
        with self._library.TensorDeserializer(path, device="cpu", encryption=encryption) as file:
            return dict(file)


SEALERS = {"semiopen": SemiOpen, "cryptotensors": CryptoTensors, "tensorizer": Tensorizer}
