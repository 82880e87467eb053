"""Reaching a Hugging Face hub, and turning a folder or a repo id into a local folder.

huggingface_hub is imported only where it is needed, since local folders do without it.
"""

import contextlib
import glob
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from semiopen.formats.errors import SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.manifest import MANIFEST_FILE
from semiopen.formats.oms import SIGNATURE_FILE
from semiopen.formats.package import _LOADER_FILE, _LOADER_FOLDERS, SignedPackage, open_package

HUB_OPTIONS = ("revision", "token", "endpoint", "cache_dir", "local_files_only", "force_download")
LOG_IN = "Run `hf auth login`, or set HF_TOKEN."
COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_REF_NAME = re.compile(r"(?!.*\.\.)[^/\s.][^\s\\~^:?*\[]*(?<![/.])")
_TIMEOUTS = {"connect": 20.0, "read": 600.0, "write": 600.0}


@dataclass(frozen=True)
class HubAccess:
    """An endpoint, and the token that may go there and nowhere else."""

    endpoint: str
    token: str | None = field(repr=False)

    @classmethod
    def resolve(cls, endpoint: str | None, token: str | bool | None) -> "HubAccess":
        """Fills in the client's defaults: HF_ENDPOINT, and HF_TOKEN or the saved login."""
        from huggingface_hub import constants, errors
        from huggingface_hub.utils._headers import get_token_to_send

        endpoint = (endpoint or constants.ENDPOINT).rstrip("/")
        origin = _origin(endpoint)
        # The URL is not repeated, since it may hold a password.
        if origin is None or re.search(r"[@?#\s]", endpoint):
            raise SourceError(
                "The hub's endpoint is not a plain http or https URL.",
                "Write it as https://hub.example.com or https://example.com/prefix.",
            )
        try:
            secret = (get_token_to_send(token) or "").strip()
        except (errors.LocalTokenNotFoundError, errors.OIDCError):
            raise SourceError("No hub token was found.", LOG_IN) from None
        # The HTTP library would quote a malformed header in its error.
        if not re.fullmatch(r"[!-~]*", secret):
            raise SourceError("The hub token holds a space or a character that no token has.")
        if secret and origin[0] == "http" and origin[1] not in ("localhost", "127.0.0.1", "::1"):
            message = f"The hub token travels unencrypted to {endpoint}. Use https."
            warnings.warn(message, SemiOpenWarning, stacklevel=2)
        return cls(endpoint, secret or None)

    @property
    def client_options(self) -> dict[str, Any]:
        return {"endpoint": self.endpoint, "token": self.token or False}

    @contextlib.contextmanager
    def confined(self) -> Iterator[None]:
        """Every call to the client belongs inside this."""
        _install_guard()
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)

    def describe(self, error: BaseException) -> str:
        """What went wrong, as a clause that holds neither the token nor a signed URL."""
        causes = _causes(error)
        if (response := failed_response(error)) is not None:
            said = response.headers.get("X-Error-Message")
            place = _origin(str(response.url))
            host = self.endpoint if place == _origin(self.endpoint) else response.url.host
            text = f"{host} answered {response.status_code}" + (f" ({said})" if said else "")
        elif _is_network_failure(error):
            text = f"{self.endpoint} cannot be reached ({causes[-1]})"
        elif isinstance(causes[-1], OSError):
            text = str(causes[-1])
        else:
            text = f"{self.endpoint} did not answer as a hub does ({causes[-1]})"
        text = text.replace(self.token, "<token>") if self.token else text
        return re.sub(r"\?\S+", "", " ".join(text.split()))[:400].rstrip(".")


def client_failures() -> tuple[type[Exception], ...]:
    """All that the client raises for a failed request or a reply of the wrong shape."""
    import httpx2

    malformed = (ValueError, KeyError, TypeError, AttributeError, httpx2.InvalidURL)
    return (httpx2.HTTPError, OSError, RuntimeError, *malformed)


def failed_response(error: BaseException) -> Any:
    """The HTTP response behind `error`, or None."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def failed_status(error: BaseException) -> int | None:
    return getattr(failed_response(error), "status_code", None)


def is_ref_name(name: str) -> bool:
    return name.isprintable() and _REF_NAME.fullmatch(name) is not None


def loader_would_read(name: str) -> bool:
    """Whether a file at this path fails a package's check unless it is signed."""
    top, slash, _ = name.partition("/")
    if slash and top in _LOADER_FOLDERS:
        return True
    return _LOADER_FILE.fullmatch(top) is not None and not top.startswith("._")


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
    before_download: Callable[[SignedPackage], object] = lambda package: None,
) -> Path:
    """As `local_folder`, but fetches only the signed files and those that spoil the package.

    Without `whole`, only the manifest and the signature. `before_download` may refuse a hub's
    package on the strength of those two.
    """
    if folder := _existing_folder(source):
        return folder / subfolder
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    with _snapshot(str(source), options) as snapshot:
        names = [MANIFEST_FILE, SIGNATURE_FILE]
        folder = snapshot.fetch([glob.escape(prefix + name) for name in names]) / prefix
        if not (folder / MANIFEST_FILE).exists():
            raise SourceError(
                f"{source} is not a semiopen package: it has no {prefix}{MANIFEST_FILE}.",
                "Give a repo that `semiopen push` wrote.",
            )
        if whole:
            package = open_package(folder)
            before_download(package)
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
                if self._force or not (_is_outage(error) and self._ref.is_file()):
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


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else [])]


def _is_network_failure(error: BaseException) -> bool:
    import httpx2

    return any(isinstance(cause, httpx2.TransportError) for cause in _causes(error))


def _is_outage(error: BaseException) -> bool:
    status = failed_status(error)
    return _is_network_failure(error) if status is None else status == 429 or status >= 500


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        usual_port = {"http": 80, "https": 443}[parts.scheme]
        return (parts.scheme, parts.hostname, parts.port or usual_port) if parts.hostname else None
    except (KeyError, ValueError):
        return None


_in_use: list[HubAccess] = []
_installing = threading.Lock()


def _guard(request: Any) -> None:
    """Sees each request of the client, redirects included. Does nothing outside `confined`.

    The client would send the token to any LFS verify URL or next page that a hub names, and on a
    redirect to huggingface.co. It would also ask its default hub for a list of coding agents.
    """
    if not (accesses := list(_in_use)):
        return
    if request.url.path.endswith("/api/agent-harnesses"):
        raise ConnectionRefusedError("This request is not part of any transfer.")
    sent = request.headers.get("Authorization")
    owners = [access for access in accesses if access.token and sent == f"Bearer {access.token}"]
    if owners and _origin(str(request.url)) not in {_origin(each.endpoint) for each in owners}:
        del request.headers["Authorization"]
    # Most of the client's calls would wait for a silent server forever.
    given = request.extensions.get("timeout", {})
    limits = {phase: given.get(phase) or seconds for phase, seconds in _TIMEOUTS.items()}
    request.extensions["timeout"] = given | limits


def _install_guard() -> None:
    """The client has one session a process, and makes a new one after a failed connection."""
    from huggingface_hub.utils import _http

    def guarded(client: Any) -> Any:
        if _guard not in client.event_hooks["request"]:
            client.event_hooks["request"].insert(0, _guard)
        return client

    with _installing:
        factory = _http._GLOBAL_CLIENT_FACTORY
        if getattr(factory, "__module__", None) != __name__:
            # set_client_factory would close the session under other threads.
            _http._GLOBAL_CLIENT_FACTORY = lambda: guarded(factory())
        guarded(_http.get_session())
