"""What goes into a bundle."""

from collections.abc import Iterator
from pathlib import Path

import semiopen
from semiopen.formats.signing import PublicKey

_FILES = Path(__file__).with_name("files")
REQUIREMENTS = _FILES / "requirements.txt"
_COPIED = ("Containerfile", "LICENSE", "install.sh", "requirements.txt", "semiopen-enclave.service")
# Every module that is measured, by its folder. A test holds this to what the entry point imports.
_MODULES = {
    "formats": "documents environment errors files protocols signing",
    "formats/licensing": "key_release license",
    "formats/package": "file_faults file_kinds manifest onnx_layout shard signature signed "
    "tensor_files",
    "formats/tee": "hardware_policy",
    "formats/wire": "connection_file frames problems",
    "runtime": "",
    "runtime/process": "console framing hardening rate_limit sockets",
    "runtime/enclave": "lifetime standalone",
    "runtime/enclave/attestation": "attesters tsm",
    "runtime/enclave/engines": "choice interface joining onnx_engine onnx_masks",
    "runtime/enclave/entry_points": "bundled",
    "runtime/enclave/lease": "brokers failover grant_sources key_request leasing meter "
    "statements tls",
    "runtime/enclave/serving": "grouping limits monitoring scheduler server session states",
}
_MAIN = b"""\
from pathlib import Path

from semiopen.runtime.enclave.entry_points.bundled import main

main(root_key=Path(__file__).absolute().with_name("root.pem"))
"""


def bundle_files(root: PublicKey) -> dict[str, bytes]:
    return {
        **{name: (_FILES / name).read_bytes() for name in _COPIED},
        **{f"app/{name}": source for name, source in app_code().items()},
        "app/root.pem": root.pem,  # Encoded anew, so nothing else in the key's file comes along.
    }


def app_code() -> dict[str, bytes]:
    return {
        **{f"semiopen/{name}": source for name, source in _code()},
        "semiopen/__init__.py": f'__version__ = "{semiopen.__version__}"\n'.encode(),
        "__main__.py": _MAIN,
    }


def _code() -> Iterator[tuple[str, bytes]]:
    package = Path(semiopen.__file__).parent
    for folder, names in _MODULES.items():
        for name in ("__init__", *names.split()):
            yield f"{folder}/{name}.py", (package / folder / f"{name}.py").read_bytes()
