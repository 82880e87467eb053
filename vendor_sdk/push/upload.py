"""Sending a package's large files to a hub's storage, where no reader sees them until a commit."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperationAdd, errors

from semiopen.formats.errors import IntegrityError, SemiOpenError
from semiopen.formats.files import read_capped
from semiopen.runtime.compat.huggingface_hub import is_ignored, uses_xet, without_xet
from semiopen.runtime.hub.endpoint import client_failures
from semiopen.vendor_sdk.jobs.progress import Progress
from semiopen.vendor_sdk.push.remote_repo import Remote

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
                if not uses_xet() or isinstance(error, errors.HfHubHTTPError):
                    raise
                fallback.enter_context(without_xet())
                send(addition)
            if is_ignored(addition):
                raise SemiOpenError(
                    f"The repo's .gitignore would leave out {addition.path_in_repo}.",
                    "Remove that rule from the repo.",
                )
            done += addition.upload_info.size
    progress("Uploading", done, total)
