"""What a repo already gives away, now or in its history."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import sha256_file
from semiopen.formats.package.file_kinds import may_be_weights
from semiopen.formats.package.manifest import MANIFEST_FILE, Manifest
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import SignedPackage, open_package
from semiopen.vendor_sdk.packing.lineage import layer_words
from semiopen.vendor_sdk.push.remote_repo import Remote

MAX_COMMITS = 200

_MAX_METADATA_BYTES = 16 << 20
_NEW_REPO = "Anyone who can read the repo can fetch them: push to a new repo to keep them sealed."


@dataclass(frozen=True)
class RepoContents:
    """What one commit holds."""

    package: SignedPackage | None
    plaintext: list[str]  # Weights, or archives that may hold some, that are no part of it.


class Survey:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._packages: dict[tuple[str, ...], SignedPackage | None] = {}
        self._digests: dict[str, str] = {}
        self.history: dict[str, SignedPackage] = {}  # By commit, once that has been checked.

    def contents(self, commit: str | None) -> RepoContents:
        if commit is None:
            return RepoContents(None, [])
        package = self._package(commit)
        signed = package.digests if package else {}
        plaintext = [
            name
            for name in sorted(filter(may_be_weights, self._remote.tree(commit)))
            if name not in signed or signed[name] != self.digest(commit, name)
        ]
        return RepoContents(package, plaintext)

    def refuse_plaintext(self, tips: dict[str, str]) -> None:
        """`tips` gives the commit of each branch and tag."""
        for ref, commit in tips.items():
            if names := self.contents(commit).plaintext:
                raise SemiOpenError(
                    f"{self._remote.repo_id} holds plaintext weights at {ref}: {_some(names)}.",
                    "Push to a new repo. Deleting them would leave them in this one's history.",
                )

    def check_history(
        self, tips: Iterable[str], manifest: Manifest, allow_fewer_layers: bool
    ) -> list[str]:
        """Returns the warnings."""
        messages = []
        commits = dict.fromkeys(tips)
        for tip in list(commits):
            ancestry = self._remote.ancestry(tip)
            if ancestry is None:
                messages.append("This hub lists no history, so earlier commits were not checked.")
                break
            commits |= dict.fromkeys(ancestry)
        if len(commits) > MAX_COMMITS:
            messages.append(f"Only {MAX_COMMITS} of the {len(commits)} commits were checked.")
        found = {commit: self.contents(commit) for commit in list(commits)[:MAX_COMMITS]}

        if leak := next((commit for commit in found if found[commit].plaintext), None):
            messages.append(
                f"The repo's history holds plaintext weights, which may expose the sealed layers: "
                f"{_some(found[leak].plaintext)} in commit {leak[:12]}. {_NEW_REPO}"
            )
        self.history = {commit: each.package for commit, each in found.items() if each.package}
        earlier = {commit: package.manifest for commit, package in self.history.items()}
        if earlier:
            commit, least = min(earlier.items(), key=lambda item: item[1].sealed_layers)
            if least.sealed_layers < manifest.sealed_layers:
                layers = layer_words(range(least.sealed_layers, manifest.sealed_layers))
                messages.append(
                    f"The repo's history exposes {layers}, which this package seals: commit "
                    f"{commit[:12]} holds {least.name} {least.version} with only "
                    f"{least.sealed_layers} sealed. {_NEW_REPO}"
                )
            if not allow_fewer_layers:
                self._refuse_to_unseal(list(earlier.values()), manifest)
        return messages

    def _refuse_to_unseal(self, earlier: list[Manifest], manifest: Manifest) -> None:
        deepest = max(earlier, key=lambda each: each.sealed_layers)
        is_there = any(each.package_id == manifest.package_id for each in earlier)
        if deepest.sealed_layers > manifest.sealed_layers and not is_there:
            layers = layer_words(range(manifest.sealed_layers, deepest.sealed_layers))
            raise SemiOpenError(
                f"This package leaves open {layers}, which {deepest.name} {deepest.version} in "
                f"{self._remote.repo_id} seals.",
                "Pack with as many layers, or pass --allow-fewer-layers.",
            )

    def _package(self, commit: str) -> SignedPackage | None:
        tree, names = self._remote.tree(commit), (MANIFEST_FILE, SIGNATURE_FILE)
        if not all(name in tree and tree[name].size <= _MAX_METADATA_BYTES for name in names):
            return None
        blobs = tuple(tree[name].blob_id for name in names)
        if blobs not in self._packages:
            folder = Path(tempfile.mkdtemp(dir=self._remote.scratch))
            for name in names:
                shutil.copyfile(self._remote.download(commit, name), folder / name)
            try:
                self._packages[blobs] = open_package(folder)
            except SemiOpenError:
                self._packages[blobs] = None  # So nothing vouches for the weights beside it.
        return self._packages[blobs]

    def digest(self, commit: str, name: str) -> str:
        file = self._remote.tree(commit)[name]
        if file.lfs is not None:
            return file.lfs.sha256
        if file.blob_id not in self._digests:
            self._digests[file.blob_id] = sha256_file(self._remote.download(commit, name))
        return self._digests[file.blob_id]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
