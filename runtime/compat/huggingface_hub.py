"""What semiopen needs of huggingface_hub beyond its public interface.

The library is imported only where it is needed, since local folders do without it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_installing = threading.Lock()


def watch_requests(hook: Callable[[Any], None]) -> None:
    """Show `hook` each request of the client before it is sent, for the life of the process.

    The client has one session a process, and makes a new one after a failed connection.
    """
    from huggingface_hub.utils import _http

    def watched(client: Any) -> Any:
        if hook not in client.event_hooks["request"]:
            client.event_hooks["request"].insert(0, hook)
        return client

    with _installing:
        factory = _http._GLOBAL_CLIENT_FACTORY
        if getattr(factory, "__module__", None) != __name__:
            # set_client_factory would close the session under other threads.
            _http._GLOBAL_CLIENT_FACTORY = lambda: watched(factory())
        watched(_http.get_session())


def skip_card_checks(api: Any) -> None:
    """`create_commit` has the hub check a README.md, and fails on a hub without that route."""
    api._validate_yaml = lambda *args, **options: None


def check_card(api: Any, text: str) -> None:
    """The public `RepoCard.validate` would send the card to the default hub, and not to this."""
    type(api)._validate_yaml(api, text)


def is_ignored(addition: Any) -> bool:
    """Whether the repo's .gitignore keeps it out of a commit. Known once it is preuploaded."""
    return bool(addition._should_ignore)


def uses_xet() -> bool:
    from huggingface_hub.utils._runtime import is_xet_available

    return is_xet_available()


@contextlib.contextmanager
def without_xet() -> Iterator[None]:
    """The client has no fallback of its own, and no switch but this one for the whole process."""
    from huggingface_hub import constants

    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = before


@dataclass(frozen=True)
class CachedRepo:
    """Where the client keeps one model's repo."""

    cache: Path
    repo_id: str

    def snapshot(self, commit: str) -> Path:
        return self._storage / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        ref = self._storage / "refs" / revision
        return ref.read_text().strip() if ref.is_file() else None

    def point(self, revision: str, commit: str) -> None:
        from huggingface_hub.file_download import _cache_commit_hash_for_specific_revision

        _cache_commit_hash_for_specific_revision(str(self._storage), revision, commit)

    @property
    def _storage(self) -> Path:
        return self.cache / f"models--{self.repo_id.replace('/', '--')}"
