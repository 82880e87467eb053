"""A model's folder or hub repo: what files it has, and fetching only those that are needed."""

import fnmatch
import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SourceError
from semiopen.formats.files import StrPath, read_capped, user_path
from semiopen.formats.manifest import Source
from semiopen.runtime.hub import check_hub_options, local_folder
from semiopen.runtime.hub_access import HubAccess, client_failures

_MAX_JSON_BYTES = 64 << 20
_LFS_POINTER = b"version https://git-lfs"


class Location:
    def __init__(
        self, source: StrPath, hub_options: Mapping[str, Any], small_files: Sequence[str]
    ) -> None:
        """Fetches the files that match `small_files`, and no others."""
        check_hub_options(hub_options)
        self._is_local = user_path(source).is_dir()
        if self._is_local and hub_options.get("revision") is not None:
            raise SourceError(f"{source} is a folder, so it has no revisions.")
        self.folder = local_folder(source, hub_options, list(small_files))
        self.label = str(source)
        # A folder's own name only: the rest of its path is no customer's business.
        name = Path(os.path.abspath(self.folder)).name if self._is_local else str(source)
        revision = None if self._is_local else self.folder.name
        self.source = Source.from_fields({"name": name, "revision": revision}, "The source's name")
        # Pinned, so that every file comes from one commit.
        self._options = {**hub_options, "revision": revision}
        self.sizes = {
            path.name: path.stat().st_size for path in self.folder.iterdir() if path.is_file()
        }
        if not self._is_local:
            self.sizes |= self._listing()
        for pattern in small_files:
            for name in fnmatch.filter(self.sizes, pattern):
                self._refuse_pointer(name)

    def _listing(self) -> dict[str, int]:
        """Empty when the hub is out of reach, so that the cache alone decides."""
        from huggingface_hub import HfApi, RepoFile, is_offline_mode

        if self._options.get("local_files_only") or is_offline_mode():
            return {}
        access = HubAccess.resolve(self._options.get("endpoint"), self._options.get("token"))
        api = HfApi(**access.client_options)
        try:
            with access.confined():
                entries = list(api.list_repo_tree(self.label, revision=self.source.revision))
        except client_failures():
            return {}
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

    def bytes_to_download(self, names: Sequence[str]) -> int:
        return sum(self.sizes[name] for name in names if not (self.folder / name).exists())

    def fetch(self, names: Sequence[str]) -> list[Path]:
        if not self._is_local and not all((self.folder / name).exists() for name in names):
            local_folder(self.label, self._options, [glob.escape(name) for name in names])
        for name in names:
            self._refuse_pointer(name)
        return [self.folder / name for name in names]

    def read_json(self, name: str) -> dict[str, Any]:
        """As leniently as transformers does: real configs repeat keys and hold Infinity."""
        path = self.folder / name
        try:
            fields = json.loads(read_capped(path, _MAX_JSON_BYTES))
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise SourceError(f"{path} is not a JSON object.")
        return fields

    def _refuse_pointer(self, name: str) -> None:
        path = self.folder / name
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise SourceError(
                        f"{path} is a Git LFS pointer, not the file.", "Run `git lfs pull`."
                    )
