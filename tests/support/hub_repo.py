"""What the loopback hub stores: repos of commits, with branches and tags."""

import hashlib
import secrets
from dataclasses import dataclass, field

LFS_SUFFIXES = (".safetensors", ".bin", ".pth", ".model", ".gguf")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_lfs(path, size):
    return size > 0 and (path.endswith(LFS_SUFFIXES) or size > 10 << 20)


def tree_entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": git_oid(data)}
    if is_lfs(path, len(data)):
        pointer = f"oid sha256:{sha256(data)}\nsize {len(data)}\n".encode()
        lfs = {"oid": sha256(data), "size": len(data), "pointerSize": len(pointer)}
        entry |= {"oid": git_oid(pointer), "lfs": lfs}
    return entry


@dataclass
class Commit:
    id: str
    parent: str | None
    title: str
    files: dict[str, bytes]


@dataclass
class Repo:
    private: bool | None = True
    gated: bool = False
    commits: dict[str, Commit] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    def commit(self, files, branch="main", title="Seed"):
        """Make `files` the whole content of `branch`. Returns the commit's id."""
        commit = Commit(secrets.token_hex(20), self.branches.get(branch), title, dict(files))
        self.commits[commit.id] = commit
        self.branches[branch] = commit.id
        return commit.id

    def find(self, revision):
        return self.commits.get(self.branches.get(revision) or self.tags.get(revision) or revision)

    def files(self, revision="main"):
        return self.find(revision).files

    def history(self, revision="main"):
        commit = self.find(revision)
        return [commit, *(self.history(commit.parent) if commit.parent else [])]
