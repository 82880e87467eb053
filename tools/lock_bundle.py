"""Pin the wheels of the enclave's bundle and image, by hash, to the versions in this environment.

python tools/lock_bundle.py
"""

import hashlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from packaging.utils import parse_wheel_filename

VENDOR_SDK = Path(__file__).parents[1] / "vendor_sdk"
LOCK = VENDOR_SDK / "bundle/files/requirements.txt"
TORCH_LOCK = VENDOR_SDK / "image/inputs/torch-requirements.txt"
# What the enclave imports, directly or not. The bundle's test fails when one is missing.
NAMES = (
    "annotated-types",
    "cffi",
    "cryptography",
    "numpy",
    "onnxruntime",
    "pydantic",
    "pydantic-core",
    "typing-extensions",
    "typing-inspection",
)
# What the torch engine imports besides. They declare more, such as a fetcher of kernels.
TORCH_NAMES = (
    "anyio",
    "filelock",
    "h11",
    "httpcore2",
    "httpx2",
    "huggingface-hub",
    "idna",
    "jinja2",
    "markupsafe",
    "mpmath",
    "packaging",
    "pyyaml",
    "regex",
    "safetensors",
    "sympy",
    "tokenizers",
    "tqdm",
    "transformers",
    "truststore",
)
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MACHINES = ("x86_64", "aarch64")  # Arm has neither TEE, but can run a simulated enclave.
PLATFORMS = ("manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 29)))


def pinned(names: Sequence[str], pythons: Sequence[str], machines: Sequence[str]) -> list[str]:
    pins = {name: f"{name}=={version(name)}" for name in names}
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for python, machine in itertools.product(pythons, machines):
            command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
            command += ["--no-deps", "--only-binary", ":all:", "--python-version", python]
            command += [f"--platform={platform}_{machine}" for platform in PLATFORMS]
            subprocess.run([*command, *pins.values()], check=True)
        fetched = list(Path(folder).iterdir())
        for name, pin in pins.items():
            wheels = [wheel for wheel in fetched if parse_wheel_filename(wheel.name)[0] == name]
            digests = sorted(hashlib.sha256(wheel.read_bytes()).hexdigest() for wheel in wheels)
            lines.append(" \\\n    --hash=sha256:".join([pin, *digests]))
    return lines


def main() -> None:
    heading = "# Written by tools/lock_bundle.py."
    lines = [f"{heading} Install with --require-hashes --no-deps."]
    LOCK.write_text("\n".join([*lines, *pinned(NAMES, PYTHONS, MACHINES), ""]))
    # Run this where torch's CPU build is installed, and pip can fetch it.
    lines = [heading, *pinned(("torch", *TORCH_NAMES), ["3.11"], ["x86_64"]), ""]
    TORCH_LOCK.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
