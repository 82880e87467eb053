"""Sending a package's large files to a hub's storage, where no reader sees them until a commit."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import CommitOperationAdd, constants, errors
from huggingface_hub.utils._runtime import is_xet_available

from semiopen.formats.errors import IntegrityError, SemiOpenError
from semiopen.formats.files import read_capped
from semiopen.runtime.hub_access import client_failures
from semiopen.vendor_sdk.progress import Progress
from semiopen.vendor_sdk.push._remote import Remote

# Hubs take files up to about this size within the commit itself, and compare them with no digest.
_INLINE_BYTES = 10 << 20


def stage(folder: Path, digests: Mapping[str, str]) -> list[CommitOperationAdd]:
    """One addition a file, each tied to the bytes that were verified."""
    additions = []
    for name, digest in sorted(digests.items()):
        path = folder / name
        if path.stat().st_size > _INLINE_BYTES:
            addition = CommitOperationAdd(name, path)
            addition.upload_info.sha256 = bytes.fromhex(digest)  # Also spares a second hashing.
        else:
            data = read_capped(path, _INLINE_BYTES)
            if hashlib.sha256(data).hexdigest() != digest:
                raise IntegrityError(f"{path} changed during the push.")
            addition = CommitOperationAdd(name, data)
        additions.append(addition)
    return additions


def upload(
    remote: Remote, additions: list[CommitOperationAdd], branch: str | None, progress: Progress
) -> None:
    """File by file, so that each is finished and need not be sent again if a later one fails."""

    def send(addition: CommitOperationAdd) -> None:
        remote.api.preupload_lfs_files(
            remote.repo_id, [addition], revision=branch, free_memory=False
        )

    done, total = 0, sum(addition.upload_info.size for addition in additions)
    with contextlib.ExitStack() as fallback:
        for addition in additions:
            progress("Uploading", done, total)
            try:
                send(addition)
            except client_failures() as error:
                # The Xet client's errors are plain ones. An HTTP error comes from the hub's API.
                if not is_xet_available() or isinstance(error, errors.HfHubHTTPError):
                    raise
                fallback.enter_context(_without_xet())
                send(addition)
            if addition._should_ignore:
                raise SemiOpenError(
                    f"The repo's .gitignore would leave out {addition.path_in_repo}.",
                    "Remove that rule from the repo.",
                )
            done += addition.upload_info.size
    progress("Uploading", done, total)


@contextlib.contextmanager
def _without_xet() -> Iterator[None]:
    """The client has no fallback of its own, and no switch but this one."""
    constants.HF_HUB_DISABLE_XET = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = False
