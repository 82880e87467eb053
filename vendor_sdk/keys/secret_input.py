"""Reading a passphrase or a PIN: from a file or else the terminal.

It is never an argument or a variable's value, which others can see.
"""

import getpass
import os

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.files import StrPath, user_path

_MAX_BYTES = 4096


def read_secret(
    file: StrPath | None, kind: str, what: str, variable: str, *, is_new: bool = False
) -> str:
    """`kind` is "passphrase" or "PIN", `what` is what it opens, and `variable` names its file."""
    text = _typed(kind, what, variable, is_new) if file is None else _read_from(file, kind)
    if not text:
        raise KeyStoreError(f"The {kind} for {what} is empty.")
    return text


def _read_from(path: StrPath, kind: str) -> str:
    try:
        with user_path(path).open("rb") as file:  # May be a pipe from a secret manager.
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise KeyStoreError(f"The {kind} file {path} is over {_MAX_BYTES} bytes.")
        # Existing stores' keys derive from this result, so it must never change for any input.
        # `formats.text.decode` would not do: it also takes UTF-32, and may change with its library.
        is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return data.decode("utf-16" if is_utf16 else "utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise KeyStoreError(f"The {kind} file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise KeyStoreError(f"The {kind} file {path} is not UTF-8 text.") from None


def _typed(kind: str, what: str, variable: str, is_new: bool) -> str:
    asked = f"New {kind}" if is_new else kind[0].upper() + kind[1:]
    try:
        # With no terminal, getpass would fall back on standard input, which may carry a request.
        os.close(os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY))
        text = getpass.getpass(f"{asked} for {what}: ")
        if is_new and text != getpass.getpass("Once more: "):
            raise KeyStoreError(f"The two {kind}s differ.", "Nothing was changed.")
    except (OSError, EOFError):
        raise KeyStoreError(
            f"{what} needs a {kind}, and none could be typed.",
            f"Name a file that holds it in {variable}.",
        ) from None
    return text
