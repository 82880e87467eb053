"""Turning a package's folder or hub repo id into a local folder."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from semiopen.formats.errors import SourceError, WrongPackageError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.derived import VENDOR_FILES, read_derivation
from semiopen.formats.package.file_kinds import (
    USUAL_LOADER_FILES,
    loader_would_read,
    may_be_legal_text,
)
from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import DERIVED_FILE, SignedPackage, open_package, pinning_hint
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.hub.snapshot import Snapshot


def existing_folder(source: StrPath) -> Path | None:
    path = user_path(source)
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise SourceError(f"{source} is a file.", "Give the folder that holds the model.")
    return None


def fetch_package(
    source: StrPath, hub: Hub, *, whole: bool, also: Collection[str] = ()
) -> SignedPackage:
    with fetching(source, hub, whole=whole, also=also) as package:
        return package


@contextmanager
def fetching(
    source: StrPath,
    hub: Hub,
    subfolder: str = "",
    *,
    whole: bool = True,
    also: Collection[str] = (),
) -> Iterator[SignedPackage]:
    """Yield a folder's package, or a repo's once its manifest, signature and `also` are here.

    Unless the block refuses it, a `whole` package's other files follow, and those that spoil it.
    """
    if folder := existing_folder(source):
        yield open_package(folder / subfolder)
        return
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    snapshot = Snapshot(str(source), hub, [prefix + MANIFEST_FILE])
    folder = snapshot.folder / prefix

    def fetch(names: Collection[str], must_exist: bool = True) -> None:
        snapshot.fetch([prefix + name for name in names], must_exist=must_exist)

    if not snapshot.present([prefix + MANIFEST_FILE]):
        raise SourceError(
            f"{source} is not a semiopen package: it has no {prefix}{MANIFEST_FILE}.",
            "Give a repo that `semiopen push` wrote.",
        )
    fetch([MANIFEST_FILE, SIGNATURE_FILE, *also])
    package = open_package(folder)
    try:
        yield package
    except WrongPackageError as error:
        if revision := snapshot.find_seal(prefix, error.seal_ids):
            error.revision, error.hint = revision, pinning_hint(revision)
        raise
    if whole:
        listed = snapshot.listing or snapshot.present(prefix + n for n in USUAL_LOADER_FILES)
        inside = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
        if DERIVED_FILE in inside:
            fetch([DERIVED_FILE])
            fetch([*VENDOR_FILES, *read_derivation(folder)[0].files])
            fetch([*filter(may_be_legal_text, package.digests.keys() & inside)], must_exist=False)
        else:
            fetch(package.digests)
        fetch([*filter(loader_would_read, inside)], must_exist=False)
    # A look at a newer manifest must not displace the copy that loads offline.
    snapshot.remember(replace=whole)
