"""One commit of a hub repo, in the hub client's cache.

The only route that a hub must have is the one that serves a file, as for transformers. Mirrors
often lack the others, so those are used where they answer and never relied on.
"""

import contextlib
import glob
import re
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning, SourceError
from semiopen.formats.files import read_capped, user_path
from semiopen.formats.package.file_kinds import loader_would_read
from semiopen.formats.package.manifest import MANIFEST_FILE, Manifest
from semiopen.formats.package.signed import MAX_METADATA_BYTES
from semiopen.runtime.compat.huggingface_hub import CachedRepo
from semiopen.runtime.hub.endpoint import (
    LOG_IN,
    HubAccess,
    client_failures,
    failed_response,
    failed_status,
    is_outage,
)
from semiopen.runtime.hub.options import Hub

COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_COMMIT_LABEL = re.compile(r"\w[\w.-]{0,199}", re.ASCII)  # Not every mirror keeps git's ids.
_REF_NAME = re.compile(r"(?!.*\.\.)[^/\s.][^\s\\~^:?*\[]*(?<![/.])")
_SEARCHED = 30  # Tags, and then commits.
_THREADS = 8
_SECONDS = 30


def is_ref_name(name: str) -> bool:
    return name.isprintable() and _REF_NAME.fullmatch(name) is not None


class Snapshot:
    """Left to resolve a branch, the client answers any refusal with whatever it has cached. So the
    commit is settled here, and the client is asked only for that.
    """

    def __init__(self, repo_id: str, hub: Hub, landmarks: Sequence[str]) -> None:
        """`landmarks` are small files of which the repo should have at least one."""
        from huggingface_hub import HfApi, constants, errors, utils

        try:
            utils.validate_repo_id(repo_id)  # type: ignore[attr-defined]
        except errors.HFValidationError:
            raise SourceError(f"There is no folder {repo_id}.") from None
        self.repo_id, self._landmarks = repo_id, landmarks
        self._revision = hub.revision or "main"
        if not is_ref_name(self._revision):
            raise SourceError(f"{self._revision!r} cannot name a branch, tag or commit.")
        self._offline = bool(hub.local_files_only) or constants.is_offline_mode()
        self._force = bool(hub.force_download)
        if self._force and self._offline:
            raise SourceError("force_download cannot be used offline.")
        token = False if self._offline else hub.token
        self._access = HubAccess.resolve(hub.endpoint, token)
        self._api = HfApi(**self._access.client_options)
        self._cache = user_path(hub.cache_dir or constants.HF_HUB_CACHE).resolve()
        self._cached = CachedRepo(self._cache, repo_id)
        self._outage: Exception | None = None
        self._fetched: set[str] = set()
        self._sizes: dict[str, int | None] = {}  # None for a file that is not there.
        self.commit = self._asked_for = self._revision
        self.listing: set[str] | None = None  # Every file, if the hub or the cache can say.
        with self._asking():
            self._settle()

    @property
    def folder(self) -> Path:
        return self._cached.snapshot(self.commit)

    def present(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that the repo has. With no listing, the hub is asked for each."""
        if self.listing is not None:
            return [name for name in names if name in self.listing]
        asked = list(names)
        with ThreadPoolExecutor(_THREADS) as pool:
            sizes = list(pool.map(self.size, asked))
        return [name for name, size in zip(asked, sizes, strict=True) if size is not None]

    def size(self, name: str) -> int | None:
        """None for a file that cannot be had."""
        if (self.folder / name).is_file():
            return (self.folder / name).stat().st_size
        if name not in self._sizes and not self._offline:
            self._sizes[name] = None
            with self._asking(name), _unless_absent():
                self._sizes[name] = self._head(name, self._asked_for).size or 0
        return self._sizes.get(name)

    def fetch(self, names: Iterable[str], *, must_exist: bool = True) -> None:
        """Into `folder`. Without `must_exist`, a file that the hub does not serve is left out."""

        def download(name: str) -> None:
            with self._asking(name), contextlib.nullcontext() if must_exist else _unless_absent():
                self._download(name)

        wanted = [
            name
            for name in sorted(set(names) - self._fetched)
            if self._force or not (self.folder / name).is_file()
        ]
        if not self._offline:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(download, wanted))
            self._fetched.update(wanted)
            return
        listed = (name for name in wanted if name in (self.listing or ()))
        if (
            missing := wanted
            if must_exist
            else [n for n in listed if loader_would_read(Path(n).name)]
        ):
            raise self._not_cached(f"only partly in the cache {self._cache}, without {missing[0]}")

    def remember(self, *, replace: bool = True) -> None:
        """Point the revision at this commit for offline use, now that its files are here."""
        if self._offline or self.commit == self._revision:
            return
        with contextlib.suppress(OSError):  # The cache may be shared and read-only.
            if replace or self._cached.commit_of(self._revision) is None:
                self._cached.point(self._revision, self.commit)

    def find_seal(self, prefix: str, seal_ids: Collection[str]) -> str | None:
        """A tag, or else a commit, that says it holds one of these. Loading it checks that."""
        api, repo = self._api, self.repo_id

        def revisions() -> Iterator[str]:
            with contextlib.suppress(*client_failures()):
                yield from [tag.name for tag in api.list_repo_refs(repo).tags][-_SEARCHED:]
            with contextlib.suppress(*client_failures()):
                yield from [each.commit_id for each in api.list_repo_commits(repo)][:_SEARCHED]

        if self._offline or not seal_ids:
            return None
        with self._access.confined(), tempfile.TemporaryDirectory(prefix="semiopen-") as cache:
            for revision in filter(is_ref_name, revisions()):
                try:
                    path = api.hf_hub_download(
                        repo, prefix + MANIFEST_FILE, revision=revision, cache_dir=cache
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

    def _settle(self) -> None:
        is_pinned = COMMIT_ID.fullmatch(self._revision) is not None
        if not self._offline and not (is_pinned and self._read_cached_tree()):
            try:
                self._ask_the_hub()
            except client_failures() as error:
                is_cached = (
                    self.folder.is_dir() if is_pinned else self._cached.commit_of(self._revision)
                )
                if self._force or not (is_outage(error) and is_cached):
                    raise
                self._outage, self._offline = error, True
                if not is_pinned:
                    warnings.warn(
                        f"Using the cached copy of {self.repo_id}, which may be out of date: "
                        f"{self._access.describe(error)}.",
                        SemiOpenWarning,
                        stacklevel=3,
                    )
        if self._offline:
            self.commit = self._cached.commit_of(self._revision) or self._revision
            if not self.folder.is_dir():
                raise self._not_cached(f"not in the cache {self._cache}")
            self._read_cached_tree()
        # Some mirrors list only what they happen to hold already.
        if not self.listing or (
            self.listing.isdisjoint(self._landmarks) and any(map(self.size, self._landmarks))
        ):
            self.listing = None

    def _ask_the_hub(self) -> None:
        from huggingface_hub import errors

        try:
            info = self._api.model_info(self.repo_id, revision=self._revision, timeout=_SECONDS)
            self.commit = self._asked_for = _checked_commit(info.sha)
            self.listing = {each.rfilename for each in info.siblings or ()}
        except client_failures() as refusal:
            if is_outage(refusal) and failed_status(refusal) is None:
                raise  # The host itself is out of reach.
            try:
                self.commit = self._commit_by_a_file(self._revision)
            except client_failures() as error:
                is_clearer = isinstance(refusal, errors.RevisionNotFoundError)
                raise (refusal if is_clearer else error) from error.__cause__
            # transformers would go on asking by the revision's name, so that may be all it serves.
            with contextlib.suppress(*client_failures()):
                self._asked_for = self._commit_by_a_file(self.commit)
        if COMMIT_ID.fullmatch(self._asked_for):
            # This call alone has the client keep the tree, by which a partial copy is known later.
            with contextlib.suppress(*client_failures()):
                self._api.snapshot_download(
                    self.repo_id,
                    revision=self.commit,
                    cache_dir=self._cache,
                    allow_patterns=[glob.escape(name) for name in self._landmarks],
                )
        self._read_cached_tree()

    def _commit_by_a_file(self, revision: str) -> str:
        for name in self._landmarks:
            try:
                return _checked_commit(self._head(name, revision).commit_hash)
            except client_failures() as error:
                is_absent = failed_status(error) == 404
                if is_absent and (commit := failed_response(error).headers.get("X-Repo-Commit")):
                    return _checked_commit(commit)
                if not is_absent or name == self._landmarks[-1]:
                    raise
        raise ValueError("a snapshot needs a landmark")

    def _read_cached_tree(self) -> bool:
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            tree = get_cached_repo_tree(self.repo_id, revision=self.commit, cache_dir=self._cache)
        except errors.CachedRepoTreeNotFoundError:
            return False
        self._sizes |= {file.path: file.size for file in tree}
        self.listing = {*(self.listing or ()), *(file.path for file in tree)}
        return True

    def _head(self, name: str, revision: str) -> Any:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.repo_id, name, revision=revision, endpoint=self._access.endpoint)
        return self._api.get_hf_file_metadata(url=url, timeout=_SECONDS)

    def _download(self, name: str) -> None:
        path = self._api.hf_hub_download(
            self.repo_id,
            name,
            revision=self._asked_for,
            cache_dir=self._cache,
            force_download=self._force,
        )
        if Path(str(path)) != self.folder / name:
            raise SourceError(
                f"{self.repo_id} changed at {self._revision!r} while it was being fetched.",
                "Try again.",
            )

    @contextlib.contextmanager
    def _asking(self, name: str | None = None) -> Iterator[None]:
        """Every request belongs inside this. `name` is the file that it is for, if any."""
        try:
            with self._access.confined():
                yield
        except client_failures() as error:
            raise self._explain(error, name) from None

    def _explain(self, error: Exception, name: str | None) -> SourceError:
        from huggingface_hub import errors

        repo, endpoint, why = self.repo_id, self._access.endpoint, self._access.describe(error)
        status = failed_status(error)
        if isinstance(error, errors.GatedRepoError):
            return SourceError(
                f"{repo} is gated.", f"Accept its terms at {endpoint}/{repo}. {LOG_IN}"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return SourceError(f"{repo} has no revision {self._revision!r} on {endpoint}.")
        if name is not None:
            hints = {401: LOG_IN, 403: LOG_IN, 404: "Ask whoever keeps that repo for the file."}
            return SourceError(
                f"{name} of {repo} cannot be fetched: {why}.", hints.get(status or 0, "Try again.")
            )
        if status in (401, 403, 404):
            return SourceError(
                f"There is no folder {repo}, and no repo of that name that you may read: {why}.",
                "Check the name, the revision and the endpoint. "
                f"A private repo needs a valid token. {LOG_IN}",
            )
        return SourceError(
            f"{repo} is not a folder, and cannot be fetched: {why}.",
            "Check the endpoint and the network, then try again.",
        )

    def _not_cached(self, state: str) -> SourceError:
        why = self._access.describe(self._outage) if self._outage else "offline mode is on"
        return SourceError(
            f"{self.repo_id} at {self._revision!r} is {state}, and {why}.",
            "Fetch it once with the hub in reach, without HF_HUB_OFFLINE or local_files_only.",
        )


def _checked_commit(commit: str | None) -> str:
    if commit is None or not _COMMIT_LABEL.fullmatch(commit):
        raise ValueError("it named no commit")
    return commit


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    """A mirror in front of a storage bucket answers 403 for a file that it lacks."""
    try:
        yield
    except client_failures() as error:
        code = getattr(failed_response(error), "headers", {}).get("X-Error-Code")
        if failed_status(error) not in (403, 404) or code not in (None, "EntryNotFound"):
            raise
