"""Every environment variable that semiopen defines. The manual's page is made from this table."""

import os

VARIABLES = {
    "SEMIOPEN_HOME": "This folder holds a vendor's keys and ledger, and a customer's record of "
    "their own fine-tunes and the statements that wait to be sent. By default it is `semiopen` in "
    "the platform's user data folder.",
    "SEMIOPEN_PASSPHRASE_FILE": "This file holds the key store's passphrase. Without it, the "
    "passphrase is asked for on the terminal.",
    "SEMIOPEN_HSM_MODULE": "This PKCS #11 module reaches the HSM that holds the root key, in place "
    "of the one that the home remembers.",
    "SEMIOPEN_HSM_PIN_FILE": "This file holds the HSM's PIN, in place of the one that the home "
    "remembers. With neither, the PIN is asked for on the terminal.",
    "SEMIOPEN_LEDGER": "The ledger is in the PostgreSQL database at this URL, when no `ledger` is "
    "given. By default it is a SQLite file in the home.",
    "SEMIOPEN_LICENSE": "This licence file is used when no `license` is given.",
    "SEMIOPEN_ENCLAVE": "These connection files, separated by colons, are used when no `enclave` "
    "is given.",
    "SEMIOPEN_VENDOR_KEY": "The public key in this file must have signed the package. It is used "
    "when no `vendor_key` is given.",
    "SEMIOPEN_ALLOW_DERIVED": "The value `1`, `true` or `yes` accepts a fine-tune that someone "
    "else saved, as `allow_derived=True` does.",
    "SEMIOPEN_ALLOW_OTHER_PACKAGE": "The value `1`, `true` or `yes` accepts an adapter or "
    "checkpoint that was tuned on another package, as `allow_other_package=True` does.",
    "SEMIOPEN_ALLOW_UNTESTED_VLLM": "The value `1`, `true` or `yes` lets a release of vLLM that "
    "semiopen is not tested with serve a package. Its answers may then be wrong.",
    "SEMIOPEN_ENGINE": "An enclave computes with this engine, `onnx` or `torch`. By default it "
    "takes `onnx` if the package has a graph and onnxruntime is installed.",
}


def setting(name: str) -> str | None:
    """Return a variable's value, or None if it is unset or empty."""
    if name not in VARIABLES:
        raise KeyError(f"{name} must be described in VARIABLES")
    return os.environ.get(name) or None


def is_switched_on(name: str) -> bool:
    return (setting(name) or "").strip().lower() in ("1", "true", "yes")
