"""The order of a push: every refusal comes before the upload, and one commit publishes it all."""

import contextlib
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationDelete, constants, errors

from semiopen.formats.errors import (
    SemiOpenError,
    SemiOpenWarning,
    SignerError,
    SourceError,
)
from semiopen.formats.files import StrPath, read_given, sha256_file, user_path
from semiopen.formats.home import home_folder, is_own_root
from semiopen.formats.package.file_faults import SIGN_AGAIN, refuse_faults
from semiopen.formats.package.file_kinds import loader_would_read
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.text import decode
from semiopen.runtime.hub.endpoint import HubAccess, client_failures, failed_status
from semiopen.runtime.hub.snapshot import COMMIT_ID, is_ref_name
from semiopen.runtime.packages.signer import check_signer, unchecked_signer
from semiopen.runtime.packages.verification import (
    open_vendors_package,
)
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.ledger.notes import note_push
from semiopen.vendor_sdk.push.marked_copies import copy_warnings
from semiopen.vendor_sdk.push.remote_repo import NO_SUCH_ROUTE, Remote, RepoState, is_same_file
from semiopen.vendor_sdk.push.survey import Survey
from semiopen.vendor_sdk.push.upload import stage, upload

_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_RUN_AGAIN = "Run the same push again: finished files are not sent twice."


@dataclass(frozen=True)
class PushResult:
    """This describes what `push` published.

    Attributes:
        repo_id: This is the repo's id, as `owner/name`.
        url: This is the repo's address on the hub.
        commit: This commit holds the package.
        revision: This is the branch that was pushed to.
        tag: This is the tag that names the package, if one was asked for.
        private: This is true if the hub says that the repo is private.
        changed: This is false if the branch already held this package.
        files: These are the package's files, all of which the commit holds.
        removed: These files of an earlier package were deleted, since this one lacks them.
        warnings: These say what the repo gives away, or what could not be checked.
    """

    repo_id: str
    url: str
    commit: str
    revision: str
    tag: str | None
    private: bool
    changed: bool
    files: list[str]
    removed: list[str]
    warnings: list[str]


def push(
    package: StrPath,
    repo_id: str,
    *,
    endpoint: str | None = None,
    token: str | bool | None = None,
    token_file: StrPath | None = None,
    revision: str | None = None,
    tag: str | None = None,
    allow_public: bool = False,
    allow_fewer_layers: bool = False,
    vendor_key: StrPath | None = None,
    progress: Progress = silent,
) -> PushResult:
    """Verify a package and publish its signed files to a private hub repo, in one commit.

    A repo that holds plaintext weights is refused. If a push is interrupted, run it again.

    Args:
        package: This is the package's folder.
        repo_id: This names the repo, as `owner/name`. It is created as private if need be.
        endpoint: This is the hub's URL. It defaults to `HF_ENDPOINT`, or else to huggingface.co.
        token: This token must be able to write to the repo. It defaults to `HF_TOKEN`, or else to
            the saved login.
        token_file: This file holds the token, in place of `token`.
        revision: This is the branch to push to, `main` by default. It is created if need be.
        tag: This tag is put on the commit. A tag that exists is never moved.
        allow_public: If true, the repo need not be private.
        allow_fewer_layers: If true, the package may seal fewer layers than an earlier one in the
            repo does, and so give those layers away.
        vendor_key: The public key in this file must have signed the package. It is needed only if
            the signer is not a root key of this home.
        progress: This is called with a step's description, the units done and the units in all.
    """
    branch = revision or "main"
    _check_names(repo_id, branch, tag)
    if token_file is not None:
        token = _read_token(token_file, token)
    access = HubAccess.resolve(endpoint, token)
    if constants.is_offline_mode():
        raise SemiOpenError("Nothing can be pushed in offline mode.", "Unset HF_HUB_OFFLINE.")
    progress("Verifying the package", 0, 1)
    signed = _verified(package, vendor_key)
    with tempfile.TemporaryDirectory(prefix="semiopen-push-") as scratch, access.confined():
        remote = Remote(access, repo_id, Path(scratch))
        job = _Push(signed, remote, branch, tag, allow_public, allow_fewer_layers)
        try:
            result = job.run(progress)
        except client_failures() as error:
            raise job.explain(error) from None
    if is_own_root(signed.manifest.root):
        note_push(home_folder(), signed.manifest.seal_id, result.url, result.commit, tag)
    return result


def _check_names(repo_id: str, branch: str, tag: str | None) -> None:
    if not _REPO_ID.fullmatch(repo_id):
        raise SemiOpenError(f"{repo_id!r} is not a repo id.", "Write it as owner/name.")
    for kind, name in (("branch", branch), ("tag", tag)):
        if name is not None and (
            not is_ref_name(name) or name.startswith("refs/") or COMMIT_ID.fullmatch(name)
        ):
            raise SemiOpenError(f"{name!r} cannot name a {kind}.")
    if tag in (branch, "main"):
        raise SemiOpenError(f"The tag {tag!r} has the name of a branch.", "Choose another tag.")


def _read_token(path: StrPath, token: str | bool | None) -> str:
    if token is not None:
        raise SemiOpenError("Give token or token_file, not both.")
    if not user_path(path).is_file():
        # The path is not repeated, since it may be the token, given by mistake.
        raise SourceError("The token file does not exist.", "Give the path of a file.")
    if (text := decode(read_given(path, 16 << 10, "The token file"))) is None:
        raise SourceError(f"The token file {path} is not UTF-8 text.")
    if token := text.strip():
        return token
    raise SourceError(f"The token file {path} is empty.")


def _verified(package: StrPath, vendor_key: StrPath | None) -> SignedPackage:
    signed = open_vendors_package(package, "push")
    if check_signer(signed, vendor_key) == "unchecked":
        raise SignerError(unchecked_signer(signed))
    refuse_faults(signed.folder, signed.file_faults(SIGN_AGAIN))
    return signed


class _Push:
    def __init__(
        self,
        package: SignedPackage,
        remote: Remote,
        branch: str,
        tag: str | None,
        allow_public: bool,
        allow_fewer_layers: bool,
    ) -> None:
        self.package, self.remote, self.branch, self.tag = package, remote, branch, tag
        self.allow_public, self.allow_fewer_layers = allow_public, allow_fewer_layers
        signature = sha256_file(package.folder / SIGNATURE_FILE)
        self.digests = package.digests | {SIGNATURE_FILE: signature}
        self.survey = Survey(remote)
        self.outcome = "Nothing was published"

    def run(self, progress: Progress) -> PushResult:
        remote = self.remote
        progress("Checking the repo", 0, 1)
        state = remote.create_if_absent()
        self._require_visibility(state)
        refs = remote.refs()
        if refs and f"refs/tags/{self.branch}" in refs:
            raise SemiOpenError(f"{self.branch!r} is a tag, which never moves.", "Give a branch.")
        head = remote.commit_at(self.branch)
        parent = head or state.head
        tagged = remote.commit_at(self.tag) if self.tag else None

        known = {self.branch: head, "the default branch": state.head} | dict(refs or {})
        tips = {ref: commit for ref, commit in known.items() if commit}
        self.survey.refuse_plaintext(tips)
        stale = self._stale_files(parent)
        changed = bool(stale) or not self._is_at(parent)
        is_branch = refs is not None and f"refs/heads/{self.tag}" in refs
        if tagged and (is_branch or not self._is_at(tagged)):
            raise SemiOpenError(
                f"{remote.repo_id} already has a {'branch' if is_branch else 'tag'} "
                f"{self.tag!r}, at commit {tagged[:12]}.",
                "A tag is never moved: choose another.",
            )
        messages = self.survey.check_history(
            tips.values(), self.package.manifest, self.allow_fewer_layers
        )
        messages += copy_warnings(self.package, self.survey.history, state.private is True)
        if refs is None:
            messages.append("This hub lists no branches or tags, so the others were not checked.")
        for message in messages:
            warnings.warn(message, SemiOpenWarning, stacklevel=3)

        if changed or parent is None:
            commit = self._publish(parent, head is not None, stale, progress)
        else:
            commit = parent
            if head is None:
                self._create_branch(parent)
        self.outcome = f"Commit {commit} is published"
        if self.tag and not tagged:
            self._create_tag(self.tag, commit)
        return PushResult(
            repo_id=remote.repo_id,
            url=f"{remote.access.endpoint}/{remote.repo_id}",
            commit=commit,
            revision=self.branch,
            tag=self.tag,
            private=state.private is True,
            changed=changed,
            files=sorted(self.digests),
            removed=stale,
            warnings=messages,
        )

    def explain(self, error: Exception) -> SemiOpenError:
        hint = _RUN_AGAIN
        if failed_status(error) in (401, 403):
            hint = "Give a token that may write there: `hf auth login`, HF_TOKEN or --token-file."
        why = self.remote.access.describe(error)
        return SemiOpenError(
            f"The push to {self.remote.repo_id} stopped: {why}. {self.outcome}.", hint
        )

    def _require_visibility(self, state: RepoState) -> None:
        if state.private is not True and not self.allow_public:
            status = "public" if state.private is False else "not known to be private"
            raise SemiOpenError(
                f"{self.remote.repo_id} is {status} on {self.remote.access.endpoint}.",
                "Make it private on the hub, or give --allow-public.",
            )

    def _stale_files(self, parent: str | None) -> list[str]:
        """The earlier package's files that this one lacks. Files of others are never removed."""
        earlier = self.survey.contents(parent).package
        if earlier and earlier.manifest.root != self.package.manifest.root:
            raise SemiOpenError(
                f"{self.remote.repo_id} holds a package of another signer, "
                f"{earlier.manifest.root.fingerprint}.",
                "Check the repo's name. To replace that package, delete it on the hub first.",
            )
        others = sorted(self.remote.tree(parent).keys() - self.digests.keys())
        stale = [
            name
            for name in others
            if parent
            and earlier
            and name in earlier.digests
            and earlier.digests[name] == self.survey.digest(parent, name)
        ]
        if spoilers := [name for name in others if name not in stale and loader_would_read(name)]:
            raise SemiOpenError(
                f"{self.remote.repo_id} holds {', '.join(spoilers[:3])}, which no package signed "
                "and a loader would read, so the package would not load from there.",
                "Delete that from the repo, or push to a new one.",
            )
        return stale

    def _is_at(self, commit: str | None) -> bool:
        tree = self.remote.tree(commit)
        return all(
            name in tree and is_same_file(tree[name], self.package.folder / name, digest)
            for name, digest in self.digests.items()
        )

    def _publish(
        self, parent: str | None, branch_exists: bool, stale: list[str], progress: Progress
    ) -> str:
        remote, manifest = self.remote, self.package.manifest
        if "README.md" in self.digests:
            remote.check_card(self.package.folder / "README.md")
        additions = stage(self.package.folder, self.digests)
        # A new branch is made last, so that an interrupted upload leaves no trace in the repo.
        upload(remote, additions, self.branch if branch_exists else None, progress)
        progress("Committing", 0, 1)
        self._require_visibility(remote.state())  # The upload may have taken hours.
        if parent is not None and not branch_exists:
            self._create_branch(parent)
        try:
            return remote.api.create_commit(
                remote.repo_id,
                [*additions, *(CommitOperationDelete(name, is_folder=False) for name in stale)],
                commit_message=f"Publish {manifest.name} {manifest.version}",
                commit_description=f"Package {manifest.package_id}, seal {manifest.seal_id}.",
                revision=self.branch,
                parent_commit=parent,  # All the checks were made against it.
            ).oid
        except client_failures() as error:
            if 400 <= (failed_status(error) or 0) < 500:
                raise
            # The commit may have landed, with only its answer lost.
            self.outcome = "The commit may or may not have been made"
            with contextlib.suppress(*client_failures()):
                head = remote.commit_at(self.branch)
                if head is not None and head != parent and self._is_at(head):
                    return head
            raise

    def _create_branch(self, start: str) -> None:
        try:
            self.remote.api.create_branch(self.remote.repo_id, branch=self.branch, revision=start)
        except errors.HfHubHTTPError as error:
            if failed_status(error) not in NO_SUCH_ROUTE:
                raise
            raise SemiOpenError(
                f"This hub cannot create the branch {self.branch!r}. {self.outcome}.",
                "Create it there by other means, or push to a branch that exists.",
            ) from None

    def _create_tag(self, tag: str, commit: str) -> None:
        try:
            self.remote.api.create_tag(self.remote.repo_id, tag=tag, revision=commit)
        except client_failures() as error:
            unsupported = failed_status(error) in NO_SUCH_ROUTE
            raise SemiOpenError(
                f"{self.outcome}, but not tagged {tag!r}: {self.remote.access.describe(error)}.",
                "This hub may have no tags: use the commit instead." if unsupported else _RUN_AGAIN,
            ) from None
