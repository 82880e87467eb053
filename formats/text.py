"""Turning the bytes of a user's file into text.

The enclave reads only JSON, which the JSON parser decodes, so it does without this module.
"""

from collections.abc import Sequence

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from semiopen.formats.files import StrPath, read_given

# The library takes a file for UTF-16 or UTF-32 only by its byte order mark, so none is a guess.
UNICODE = ("utf_8", "utf_16", "utf_32")


def decode(data: bytes, encodings: Sequence[str] = UNICODE) -> str | None:
    """Return the text, or None if it is in none of these encodings.

    Name only encodings that exclude each other. Among rivals the library goes by how the text
    looks, and takes some valid UTF-8 for Windows-1252 or UTF-16.
    """
    match = from_bytes(data, cp_isolation=[*encodings], threshold=float("inf")).best()
    return None if match is None else str(match)


def decode_damaged(data: bytes, errors: str) -> str:
    """Read what `decode` refuses, with one of Python's error handlers, to find what is wrong."""
    marked, _ = identify_sig_or_bom(data)
    return data.decode(marked if marked in UNICODE else "utf_8", errors)


def mend_surrogates(text: str) -> str:
    """Rejoin surrogate pairs, and turn a lone half, as of an emoji cut in two, into U+FFFD."""
    return text.encode("utf_16", "surrogatepass").decode("utf_16", "replace")


def as_utf8(data: bytes) -> bytes:
    """Undo what mail or a Windows editor does to text. Other bytes are left for their parser."""
    text = decode(data)
    return data if text is None else text.encode()


def read_carried(path: StrPath, max_bytes: int, what: str) -> bytes:
    return as_utf8(read_given(path, max_bytes, what))


def decode_to_edit(data: bytes) -> str:
    """For text that must lose no byte, in whatever encoding. `encode_edited` undoes this."""
    return as_utf8(data).decode(errors="surrogateescape")


def encode_edited(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
