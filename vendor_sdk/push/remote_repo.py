"""A repo on a hub, as far as a push needs to read and arrange it."""

import contextlib
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, errors

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.text import decode
from semiopen.runtime.compat.huggingface_hub import check_card, skip_card_checks
from semiopen.runtime.hub.endpoint import HubAccess, client_failures, failed_status

NO_SUCH_ROUTE = (404, 405, 501)

Tree = dict[str, RepoFile]


@dataclass(frozen=True)
class RepoState:
    private: bool | None  # None where the hub does not say.
    head: str | None  # Of the default branch. None before the first commit.


class Remote:
    def __init__(self, access: HubAccess, repo_id: str, scratch: Path) -> None:
        self.access, self.repo_id, self.scratch = access, repo_id, scratch
        self.api = HfApi(**access.client_options)
        skip_card_checks(self.api)  # `check_card` makes that check, where the hub has it.
        self._trees: dict[str, Tree] = {}

    def state(self) -> RepoState:
        info = self.api.model_info(self.repo_id)
        return RepoState(info.private, info.sha or None)

    def create_if_absent(self) -> RepoState:
        try:
            return self.state()
        except errors.HfHubHTTPError as error:
            if failed_status(error) not in (401, 404):
                raise
        try:
            self.api.create_repo(self.repo_id, private=True, exist_ok=True)
        except client_failures() as error:
            # The client also fails on a success whose URL it does not recognise.
            with contextlib.suppress(errors.HfHubHTTPError):
                return self.state()
            if failed_status(error) not in NO_SUCH_ROUTE:
                raise
            raise SemiOpenError(
                f"{self.repo_id} does not exist and cannot be created: "
                f"{self.access.describe(error)}.",
                "Check the endpoint and the owner's name, or create a private repo on the hub.",
            ) from None
        return self.state()

    def commit_at(self, revision: str) -> str | None:
        try:
            return self.api.model_info(self.repo_id, revision=revision).sha or None
        except errors.HfHubHTTPError as error:
            if failed_status(error) == 404:
                return None
            raise

    def refs(self) -> dict[str, str] | None:
        """Commits by full ref name, or None on a hub that cannot list them."""
        try:
            refs = self.api.list_repo_refs(self.repo_id)
        except errors.HfHubHTTPError as error:
            if failed_status(error) in NO_SUCH_ROUTE:
                return None
            raise
        return {ref.ref: ref.target_commit for ref in (*refs.branches, *refs.tags, *refs.converts)}

    def ancestry(self, commit: str) -> list[str] | None:
        """Newest first, or None on a hub that cannot list it."""
        try:
            commits = self.api.list_repo_commits(self.repo_id, revision=commit)
        except errors.HfHubHTTPError as error:
            if failed_status(error) in NO_SUCH_ROUTE:
                return None
            raise
        return [each.commit_id for each in commits]

    def tree(self, commit: str | None) -> Tree:
        if commit is None:
            return {}
        if commit not in self._trees:
            entries = self.api.list_repo_tree(self.repo_id, revision=commit, recursive=True)
            self._trees[commit] = {e.path: e for e in entries if isinstance(e, RepoFile)}
        return self._trees[commit]

    def download(self, commit: str, name: str) -> Path:
        cache = self.scratch / "cache"
        return Path(self.api.hf_hub_download(self.repo_id, name, revision=commit, cache_dir=cache))

    def check_card(self, path: Path) -> None:
        """A hub that dislikes the card's metadata would say so only after the whole upload."""
        if (text := decode(path.read_bytes(), ["utf_8"])) is None:
            raise SemiOpenError(
                f"{path} is not UTF-8 text, so the hub's client cannot commit it.",
                "Save it as UTF-8, and run `semiopen sign`.",
            )
        try:
            check_card(self.api, text)
        except client_failures() as error:
            if failed_status(error) == 400:
                # The client lists the hub's reasons below a line of its own.
                reasons = re.findall(r"^- (.+)", str(error), re.MULTILINE)
                why = self.access.scrubbed("; ".join(reasons)) or self.access.describe(error)
                raise SemiOpenError(
                    f"The hub rejects the metadata in README.md: {why}.",
                    "Mend it, and run `semiopen sign`.",
                ) from None


def is_same_file(remote: RepoFile, path: Path, sha256: str) -> bool:
    if remote.size != path.stat().st_size:
        return False
    if remote.lfs is not None:
        return remote.lfs.sha256 == sha256
    algorithm = "sha256" if len(remote.blob_id) == 64 else "sha1"
    with path.open("rb") as file:
        blob = hashlib.file_digest(file, lambda: hashlib.new(algorithm, b"blob %d\0" % remote.size))
    return remote.blob_id in (blob.hexdigest(), sha256)
