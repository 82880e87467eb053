"""Where this user's state lives, and the public part of it that any process may read."""

import os
from pathlib import Path

import platformdirs

from semiopen.formats.files import user_path
from semiopen.formats.signing import PublicKey


def home_folder() -> Path:
    chosen = os.environ.get("SEMIOPEN_HOME")
    return user_path(chosen).absolute() if chosen else platformdirs.user_data_path("semiopen")


def own_root_path(home: Path, key: PublicKey) -> Path:
    """A copy of each root's public half lies apart, so a client never opens the key store."""
    return home / "roots" / f"{key.fingerprint}.pem"


def is_own_root(key: PublicKey) -> bool:
    try:
        return own_root_path(home_folder(), key).read_bytes() == key.pem
    except OSError:
        return False
