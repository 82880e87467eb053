"""A model's folder or hub repo: what files it has, and fetching only those that are needed."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SourceError
from semiopen.formats.files import (
    LFS_POINTER,
    PULL_FROM_LFS,
    StrPath,
    is_lfs_pointer,
    open_regular,
    read_capped,
)
from semiopen.formats.package.file_kinds import is_litter
from semiopen.formats.package.manifest import Source
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.hub.snapshot import Snapshot
from semiopen.runtime.packages.download import existing_folder

_MAX_JSON_BYTES = 64 << 20
_TEMPLATES = "additional_chat_templates"  # AutoTokenizer reads through a link of this name.
_BOOKKEEPING = (".git", ".gitattributes", ".gitignore", ".cache")  # Of git and the hub's client.


class Location:
    """Every file of a repo comes from one commit. Names are paths within it."""

    def __init__(self, source: StrPath, hub: Hub, landmarks: Sequence[str]) -> None:
        """`landmarks` are small files of which a model has at least one."""
        self.label, self._snapshot = str(source), None
        if folder := existing_folder(source):
            if hub.revision is not None:
                raise SourceError(f"{source} is a folder, so it has no revisions.")
            # A folder's own name only: the rest of its path is no customer's business.
            self.folder, name, revision = folder, Path(os.path.abspath(folder)).name, None
            listing: Iterable[str] | None = files_in(folder)
        else:
            self._snapshot = snapshot = Snapshot(self.label, hub, landmarks)
            self.folder, name, revision = snapshot.folder, self.label, snapshot.commit
            listing = snapshot.listing
        self.source = Source.from_fields({"name": name, "revision": revision}, "The source's name")
        self.is_listed = listing is not None
        # Of a repo that cannot be listed, only those that the cache holds or `look_for` has found.
        self.names = set(filter(_is_content, listing or files_in(self.folder)))

    def look_for(self, names: Iterable[str]) -> list[str]:
        """Those that are there, in the order given."""
        asked = list(names)
        if self._snapshot and not self.is_listed:
            self.names.update(self._snapshot.present(asked))
        return [name for name in asked if name in self.names]

    def size(self, name: str) -> int:
        size = self._snapshot.size(name) if self._snapshot else (self.folder / name).stat().st_size
        return size or 0

    def bytes_to_download(self, names: Sequence[str]) -> int:
        return sum(self.size(name) for name in names if not (self.folder / name).exists())

    def fetch(self, names: Iterable[str], *, must_exist: bool = True) -> list[str]:
        """Those that are now in `folder`. Some mirrors list files that they do not serve."""
        asked = list(names)
        if self._snapshot:
            self._snapshot.fetch(asked, must_exist=must_exist)
        fetched = [name for name in asked if must_exist or (self.folder / name).is_file()]
        for name in fetched:
            with open_regular(self.folder / name) as file:
                if is_lfs_pointer(file.fileno()):
                    raise SourceError(f"{self.folder / name} {LFS_POINTER}.", PULL_FROM_LFS)
        return fetched

    def keep_for_offline_use(self, *, has_weights: bool) -> None:
        """A look at a newer commit's small files must not displace the copy that loads offline."""
        if self._snapshot:
            self._snapshot.remember(replace=has_weights)

    def read_json(self, name: str) -> dict[str, Any]:
        """As leniently as transformers does: real configs repeat keys and hold Infinity."""
        self.fetch([name])
        path = self.folder / name
        try:
            fields = json.loads(read_capped(path, _MAX_JSON_BYTES))
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise SourceError(f"{path} is not a JSON object.")
        return fields


def is_folder(source: StrPath) -> bool:
    return os.path.isdir(os.path.expanduser(source))


def split_revision(source: StrPath) -> tuple[str, str | None]:
    """A second model, such as a donor or a base, has its revision after an @."""
    name, _, revision = os.fspath(source).partition("@")
    return (os.fspath(source), None) if is_folder(source) else (name, revision or None)


def files_in(folder: Path) -> Iterator[str]:
    """A link to a folder may lead anywhere, so it is given as its name and a slash."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        within = Path(parent).relative_to(folder)
        names = [(within / name).as_posix() for name in files]
        yield from (name for name in names if _is_content(name) and (folder / name).is_file())
        for name in folders[:]:
            path = (within / name).as_posix()
            is_link = (folder / path).is_symlink() and path != _TEMPLATES
            if is_link or not _is_content(name):
                folders.remove(name)
            if is_link and _is_content(name):
                yield f"{path}/"


def _is_content(name: str) -> bool:
    parts = name.removesuffix("/").split("/")
    # A hub chooses these names, and they become paths.
    is_inside = not {"", ".", ".."} & set(parts)
    return is_inside and not (is_litter(name) or set(parts) & set(_BOOKKEEPING))
