"""The file in which a vendor hands out the public half of its root key."""

from semiopen.formats.files import StrPath
from semiopen.formats.signing import PublicKey
from semiopen.formats.text import read_carried


def read_public_key(path: StrPath) -> PublicKey:
    return PublicKey.load(read_carried(path, 64 << 10, "The vendor key"), str(path))
