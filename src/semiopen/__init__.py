"""Ship an LLM on-premises with its bottom layers sealed and the rest open.

    import semiopen

    semiopen.pack("HuggingFaceTB/SmolLM2-135M-Instruct", "package", epsilon=0.05)
    model = semiopen.SemiOpenModel.from_pretrained("package")

The names in `__all__` are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from semiopen.formats.errors import (
        DataError,
        EnclaveError,
        FormatError,
        GrantError,
        IntegrityError,
        KeyStoreError,
        MissingKeyError,
        NewerFormatError,
        SealedError,
        SemiOpenError,
        SemiOpenWarning,
        SignerError,
        SourceError,
        UnsupportedModelError,
    )
    from semiopen.formats.manifest import Manifest, NoDepthError, Selection
    from semiopen.runtime.chat import Chat
    from semiopen.runtime.model import SemiOpenModel
    from semiopen.runtime.verification import Verification, inspect, verify
    from semiopen.vendor_sdk.keys.store import KeyStore
    from semiopen.vendor_sdk.packing import PackResult, pack
    from semiopen.vendor_sdk.solid.selection import select

__all__ = [
    "Chat",
    "DataError",
    "EnclaveError",
    "FormatError",
    "GrantError",
    "IntegrityError",
    "KeyStore",
    "KeyStoreError",
    "Manifest",
    "MissingKeyError",
    "NewerFormatError",
    "NoDepthError",
    "PackResult",
    "SealedError",
    "Selection",
    "SemiOpenError",
    "SemiOpenModel",
    "SemiOpenWarning",
    "SignerError",
    "SourceError",
    "UnsupportedModelError",
    "Verification",
    "inspect",
    "pack",
    "select",
    "verify",
]

# Imported on first use, so that the command line and the enclave load only what they need.
# A name that is not listed here is an error class.
_MODULES = {
    "Manifest": "formats.manifest",
    "NoDepthError": "formats.manifest",
    "Selection": "formats.manifest",
    "Chat": "runtime.chat",
    "SemiOpenModel": "runtime.model",
    "Verification": "runtime.verification",
    "inspect": "runtime.verification",
    "verify": "runtime.verification",
    "KeyStore": "vendor_sdk.keys.store",
    "PackResult": "vendor_sdk.packing",
    "pack": "vendor_sdk.packing",
    "select": "vendor_sdk.solid.selection",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'semiopen' has no attribute {name!r}")
        module = importlib.import_module(f"semiopen.{_MODULES.get(name, 'formats.errors')}")
        return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
