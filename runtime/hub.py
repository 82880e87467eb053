"""Turning a folder or a hub repo id into a local folder."""

import contextlib
import glob
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning, SourceError, WrongPackageError
from semiopen.formats.files import StrPath, read_capped, user_path
from semiopen.formats.manifest import MANIFEST_FILE, Manifest
from semiopen.formats.oms import SIGNATURE_FILE
from semiopen.formats.package import (
    MAX_METADATA_BYTES,
    SignedPackage,
    loader_would_read,
    open_package,
    pinning_hint,
)
from semiopen.runtime.hub_access import LOG_IN, HubAccess, client_failures, failed_status, is_outage

HUB_OPTIONS = ("revision", "token", "endpoint", "cache_dir", "local_files_only", "force_download")
COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_SEARCHED = 30  # Tags, and then commits.
_REF_NAME = re.compile(r"(?!.*\.\.)[^/\s.][^\s\\~^:?*\[]*(?<![/.])")


def is_ref_name(name: str) -> bool:
    return name.isprintable() and _REF_NAME.fullmatch(name) is not None


def check_hub_options(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - set(HUB_OPTIONS):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def local_folder(
    source: StrPath, options: Mapping[str, Any], patterns: list[str] | None = None
) -> Path:
    """`source` itself if it is a folder; else a snapshot of the repo's files that match."""
    if folder := _existing_folder(source):
        return folder
    with _snapshot(str(source), options) as snapshot:
        folder = snapshot.fetch(patterns)
        snapshot.remember()
        return folder


def package_folder(
    source: StrPath,
    options: Mapping[str, Any],
    subfolder: str = "",
    *,
    whole: bool = True,
    also: Collection[str] = (),
    before_download: Callable[[SignedPackage], object] = lambda package: None,
) -> Path:
    """As `local_folder`, but fetches only the signed files and those that spoil the package.

    Without `whole`, only the manifest, the signature and the files in `also`. `before_download`
    may refuse a hub's package on the strength of the first two.
    """
    if folder := _existing_folder(source):
        return folder / subfolder
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    with _snapshot(str(source), options) as snapshot:
        names = {MANIFEST_FILE, SIGNATURE_FILE, *also}
        folder = snapshot.fetch([glob.escape(prefix + name) for name in sorted(names)]) / prefix
        if not (folder / MANIFEST_FILE).exists():
            raise SourceError(
                f"{source} is not a semiopen package: it has no {prefix}{MANIFEST_FILE}.",
                "Give a repo that `semiopen push` wrote.",
            )
        if whole:
            package = open_package(folder)
            try:
                before_download(package)
            except WrongPackageError as error:
                if revision := snapshot.find_seal(prefix, error.seal_ids):
                    error.revision, error.hint = revision, pinning_hint(revision)
                raise
            inside = [n.removeprefix(prefix) for n in snapshot.names if n.startswith(prefix)]
            wanted = {*package.digests, *filter(loader_would_read, inside)}
            snapshot.fetch([glob.escape(prefix + name) for name in sorted(wanted)])
        # A look at a newer manifest must not displace the copy that loads offline.
        snapshot.remember(replace=whole)
        return folder


def _existing_folder(source: StrPath) -> Path | None:
    path = user_path(source)
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise SourceError(f"{source} is a file.", "Give the folder that holds the model.")
    return None


class _Snapshot:
    """One commit of a repo, in the client's cache.

    Left to resolve a branch, the client answers any refusal with whatever it has cached. So the
    commit is settled here, and the client is asked only for that.
    """

    def __init__(self, repo_id: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        self.repo_id = repo_id
        self.revision = options.get("revision") or "main"
        if not is_ref_name(self.revision):
            raise SourceError(f"{self.revision!r} cannot name a branch, tag or commit.")
        self.offline = bool(options.get("local_files_only")) or constants.is_offline_mode()
        token = False if self.offline else options.get("token")
        self.access = HubAccess.resolve(options.get("endpoint"), token)
        self.names: list[str] = []
        self._force = bool(options.get("force_download"))
        if self._force and self.offline:
            raise SourceError("force_download cannot be used offline.")
        self._cache = user_path(options.get("cache_dir") or constants.HF_HUB_CACHE).resolve()
        self._ref = self._cache / f"models--{repo_id.replace('/', '--')}" / "refs" / self.revision
        self._commit = self.revision
        self._outage: Exception | None = None

    def settle(self) -> None:
        from huggingface_hub import HfApi, errors, get_cached_repo_tree

        api = HfApi(**self.access.client_options)
        if not self.offline and not COMMIT_ID.fullmatch(self.revision):
            try:
                commit = api.model_info(self.repo_id, revision=self.revision, timeout=30).sha
                if not COMMIT_ID.fullmatch(commit or ""):
                    raise ValueError("it named no commit")
                self._commit = str(commit)
            except client_failures() as error:
                if self._force or not (is_outage(error) and self._ref.is_file()):
                    raise
                self._outage, self.offline = error, True
                warnings.warn(
                    f"Using the cached copy of {self.repo_id}, which may be out of date: "
                    f"{self.access.describe(error)}.",
                    SemiOpenWarning,
                    stacklevel=2,
                )
        if self.offline and self._ref.is_file():
            self._commit = self._ref.read_text().strip()
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self.repo_id, revision=self._commit, cache_dir=self._cache)
            self.names = [file.path for file in tree]
        if not self.names and not self.offline:
            entries = api.list_repo_tree(self.repo_id, revision=self._commit, recursive=True)
            self.names = [entry.path for entry in entries if hasattr(entry, "size")]

    def fetch(self, patterns: list[str] | None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils._paths import filter_repo_objects

        path = snapshot_download(
            self.repo_id,
            revision=self._commit,
            allow_patterns=patterns,
            cache_dir=self._cache,
            local_files_only=self.offline,
            force_download=self._force,
            **self.access.client_options,
        )
        folder = Path(str(path))
        for name in filter_repo_objects(self.names, allow_patterns=patterns):
            if not (folder / name).is_file():
                raise SourceError(f"{name} of {self.repo_id} could not be fetched.", "Try again.")
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)  # No file matched.
        return folder

    def find_seal(self, prefix: str, seal_ids: Collection[str]) -> str | None:
        """A tag, or else a commit, that says it holds one of these. Loading it checks that."""
        from huggingface_hub import HfApi

        api = HfApi(**self.access.client_options)

        def revisions() -> Iterator[str]:
            with contextlib.suppress(*client_failures()):
                yield from [tag.name for tag in api.list_repo_refs(self.repo_id).tags][-_SEARCHED:]
            with contextlib.suppress(*client_failures()):
                yield from [c.commit_id for c in api.list_repo_commits(self.repo_id)][:_SEARCHED]

        with tempfile.TemporaryDirectory(prefix="semiopen-") as cache:
            for revision in filter(
                is_ref_name, revisions() if seal_ids and not self.offline else ()
            ):
                try:
                    path = api.hf_hub_download(
                        self.repo_id, prefix + MANIFEST_FILE, revision=revision, cache_dir=cache
                    )
                    data = read_capped(Path(path), MAX_METADATA_BYTES)
                    if Manifest.parse(data, MANIFEST_FILE).seal_id in seal_ids:
                        return revision
                except SemiOpenError:
                    continue
                except client_failures() as error:
                    if is_outage(error):
                        break
        return None

    def remember(self, *, replace: bool = True) -> None:
        """Point the revision at this commit for offline use, now that its files are here."""
        if self.offline or self._commit == self.revision or (self._ref.exists() and not replace):
            return
        from huggingface_hub.file_download import _cache_commit_hash_for_specific_revision

        storage = self._ref.parents[self.revision.count("/") + 1]
        with contextlib.suppress(OSError):  # The cache may be shared and read-only.
            _cache_commit_hash_for_specific_revision(str(storage), self.revision, self._commit)

    def explain(self, error: Exception) -> SourceError:
        from huggingface_hub import errors

        repo, endpoint, status = self.repo_id, self.access.endpoint, failed_status(error)
        if isinstance(error, errors.GatedRepoError):
            return SourceError(
                f"{repo} is gated.", f"Accept its terms at {endpoint}/{repo}. {LOG_IN}"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return SourceError(f"{repo} has no revision {self.revision!r} on {endpoint}.")
        if self.offline and isinstance(error, errors.LocalEntryNotFoundError):
            partly = isinstance(error, errors.IncompleteSnapshotError)
            why = self.access.describe(self._outage) if self._outage else "offline mode is on"
            return SourceError(
                f"{repo} at {self.revision!r} is {'only partly' if partly else 'not'} in the "
                f"cache {self._cache}, and {why}.",
                "Fetch it once with the hub in reach, without HF_HUB_OFFLINE or local_files_only.",
            )
        why = self.access.describe(error)
        if status in (401, 403, 404):
            return SourceError(
                f"There is no folder {repo}, and no repo of that name that you may read: {why}.",
                f"Check the name and the endpoint. A private repo needs a valid token. {LOG_IN}",
            )
        return SourceError(
            f"{repo} is not a folder, and cannot be fetched: {why}.",
            "Check the endpoint and the network, then try again.",
        )


@contextlib.contextmanager
def _snapshot(repo_id: str, options: Mapping[str, Any]) -> Iterator[_Snapshot]:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils._validators import validate_repo_id

    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise SourceError(f"There is no folder {repo_id}.") from None
    snapshot = _Snapshot(repo_id, options)
    try:
        with snapshot.access.confined():
            snapshot.settle()
            yield snapshot
    except client_failures() as error:
        raise snapshot.explain(error) from None
