"""How this machine reaches a token: its module, and the file with its PIN.

A module is code that gets loaded, and the PIN's file is sent to it. So neither is ever in the key
store, from where a backup or an export could bring in someone else's choice.
"""

import dataclasses
from pathlib import Path

from pydantic import Field

from semiopen.formats.documents import Document, Record, Sha256
from semiopen.formats.environment import setting
from semiopen.formats.errors import FormatError, KeyStoreError, NewerFormatError
from semiopen.formats.files import read_given, user_path, write_private
from semiopen.formats.text import as_utf8
from semiopen.vendor_sdk.keys.hsm.uri import KeyUri

_MAX_FILE_BYTES = 1 << 20
_SET_AGAIN = "Remove it, and run `semiopen keys move --hsm URI` again."


class _Route(Record):
    module: str
    pin_file: str | None


class _Routes(Document):
    FORMAT = "semiopen.hsm-access"

    roots: dict[Sha256, _Route] = Field(default_factory=dict)


def as_given(uri: str) -> KeyUri:
    """A URI that the user has just typed, with the environment's settings where it has none."""
    given = KeyUri.parse(uri)
    pin_file = given.pin_file or setting("SEMIOPEN_HSM_PIN_FILE")
    return dataclasses.replace(
        given,
        module=given.module or setting("SEMIOPEN_HSM_MODULE"),
        pin_file=pin_file and str(user_path(pin_file).absolute()),
    )


def as_remembered(home: Path, root: str, stored_uri: str) -> KeyUri:
    """A URI from the key store, with the environment's settings or else the remembered ones."""
    route = _read(home).roots.get(root)
    return dataclasses.replace(
        KeyUri.parse(stored_uri),
        module=setting("SEMIOPEN_HSM_MODULE") or (route.module if route else None),
        pin_file=setting("SEMIOPEN_HSM_PIN_FILE") or (route.pin_file if route else None),
    )


def remember(home: Path, root: str, uri: KeyUri) -> None:
    """The caller holds the key store's lock."""
    # A pipe or an open descriptor will be something else in the next command.
    is_lasting = uri.pin_file and Path(uri.pin_file).is_file()
    is_lasting = is_lasting and not str(uri.pin_file).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    route = _Route(module=uri.module or "", pin_file=uri.pin_file if is_lasting else None)
    routes = _Routes(roots=_read(home).roots | {root: route})
    write_private(_path(home), routes.to_bytes(indent=1))


def _read(home: Path) -> _Routes:
    if not (path := _path(home)).exists():
        return _Routes()
    if path.stat().st_mode & 0o022:
        raise KeyStoreError(f"{path} names code to load, and others can change it.", _SET_AGAIN)
    try:
        return _Routes.parse(as_utf8(read_given(path, _MAX_FILE_BYTES, "The file")), str(path))
    except NewerFormatError:
        raise
    except FormatError as error:
        raise KeyStoreError(error.message, _SET_AGAIN) from None


def _path(home: Path) -> Path:
    return home / "keys" / "hsm.json"
