"""Giving a new package its name and its seal a place in the key store, as if in one step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.runtime.packages.staging import check_output, claimed, staged_while
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import Catalog, SealRecord, StoreContents, UnfinishedSeal


@dataclass
class NewPackage:
    folder: Path  # Hidden, until the block ends.
    seal: tuple[SealRecord, bytes] | None = field(default=None, repr=False)  # The block sets it.


@contextmanager
def staged_package(keyring: Keyring, output: Path, overwrite: bool) -> Iterator[NewPackage]:
    """As `staged`. Wherever a kill falls, the seal is listed just if the package has its name."""
    _abandon_killed(keyring)  # Before staging clears their folders away.

    stored: list[UnfinishedSeal] = []

    def store_key() -> None:
        check_output(output, overwrite, [])
        if package.seal is None:
            raise TypeError("a package needs its seal")
        record, key = package.seal
        entry = UnfinishedSeal(seal=record, staging=os.fsencode(package.folder.absolute()))
        stored.append(entry)
        catalog = Catalog(unfinished={record.seal_id: entry})
        keyring.merge(StoreContents(catalog=catalog, secrets={record.seal_id: key}))

    try:
        with staged_while(output, store_key) as folder:
            yield (package := NewPackage(folder))
    except BaseException:
        if stored and not _has_seal(output, stored[0].seal.seal_id):
            with suppress(KeyStoreError):
                keyring.abandon(stored[0].seal.seal_id)
        raise
    # The seal counts as listed already, so a failure to say so loses nothing.
    with suppress(KeyStoreError):
        keyring.merge(stored[0].listing)


def _abandon_killed(keyring: Keyring) -> None:
    for seal_id, entry in keyring.catalog().unfinished.items():
        if entry.staging is not None:
            with suppress(OSError), claimed(Path(os.fsdecode(entry.staging))):
                keyring.abandon(seal_id)


def _has_seal(folder: Path, seal_id: str) -> bool:
    try:
        return seal_id.encode() in (folder / MANIFEST_FILE).read_bytes()
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
