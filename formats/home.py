"""Where this user's state lives, and the public part of it that any process may read."""

import hashlib
from pathlib import Path

import platformdirs

from semiopen.formats.environment import setting
from semiopen.formats.files import user_path, write_private
from semiopen.formats.signing import PublicKey


def home_folder() -> Path:
    chosen = setting("SEMIOPEN_HOME")
    return user_path(chosen).absolute() if chosen else platformdirs.user_data_path("semiopen")


def own_root_path(home: Path, key: PublicKey) -> Path:
    """A copy of each root's public half lies apart, so a client never opens the key store."""
    return home / "roots" / f"{key.fingerprint}.pem"


def is_own_root(key: PublicKey) -> bool:
    try:
        return own_root_path(home_folder(), key).read_bytes() == key.pem
    except OSError:
        return False


def statements_folder() -> Path:
    """Where a stopped enclave's statement waits until a broker has taken it."""
    return home_folder() / "statements"


def record_saving(derived_file: bytes) -> None:
    """Note in this user's home that these are the user's own weights."""
    path = _record_path(hashlib.sha256(derived_file).hexdigest())
    for folder in (home_folder(), path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    write_private(path, b"")


def was_saved_here(sha256: str) -> bool:
    return _record_path(sha256).is_file()


def _record_path(sha256: str) -> Path:
    return home_folder() / "derived-v1" / sha256
