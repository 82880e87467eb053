"""Keeping weights and keys out of the plain files that ship with a package."""

import re
from pathlib import Path

from semiopen.formats.errors import SourceError
from semiopen.formats.files import open_regular, read_capped, stays_inside
from semiopen.formats.package.file_kinds import is_legal_text, is_tokenizer_file, may_be_weights
from semiopen.formats.text import as_utf8

MAX_FILE_BYTES = 64 << 20
NOT_FOR_PEOPLE = "is no text, picture or document, so it could hold weights"

_SECRET = re.compile(
    rb'"format":\s*"semiopen\.(license|keystore|backup|export|connection)"'
    rb"|PRIVATE KEY( BLOCK)?-----(\W{0,20}(Proc-Type|DEK-Info|Version|Comment): [^\n]{0,100})*+"
    rb"[^A-Za-z0-9]{0,40}[A-Za-z0-9+/]{40}"
)
_ESCAPED_BREAK = re.compile(rb"\\(?:[nrt]|u000[9ad])|<br ?/?>|&#1[03];", re.IGNORECASE)
# How pictures, films and documents open. Tensors need no header at all, so nothing else may pass.
_MEDIA = re.compile(
    rb"\x89PNG\r\n | \xff\xd8\xff | GIF8[79]a | RIFF.{4}WEBP | .{4}ftyp | %PDF- | \xd0\xcf\x11\xe0",
    re.VERBOSE | re.DOTALL,
)
_OFFICE_FILES = (".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp")  # These are zip archives.
_CONTROL_BYTES = bytes([*range(9), *range(14, 32)])


def is_for_people(path: Path) -> bool:
    """Whether it is text, a picture or a document, and so no file of tensors or archive."""
    data = read_capped(path, MAX_FILE_BYTES)
    if _MEDIA.match(data) or (data.startswith(b"PK") and path.suffix.lower() in _OFFICE_FILES):
        return True
    text = as_utf8(data)
    # At least one in twenty of a tensor's bytes is such, and text has a stray few at most.
    return len(text) - len(text.translate(None, _CONTROL_BYTES)) <= 2 + len(text) // 100


def screen(folder: Path, name: str) -> None:
    """A LICENSE could be a customer's licence file, or a link to a key or the plaintext weights."""
    path = folder / name
    target = path.resolve()
    is_alike = target.name == path.name or any(
        is_kind(name) and is_kind(target.name) for is_kind in (is_legal_text, is_tokenizer_file)
    )
    if may_be_weights(target.name) or not (is_alike or stays_inside(folder, name)):
        raise SourceError(
            f"{path} is a link to {target}, which would be published under that name.",
            "If that is right, replace the link with a copy.",
        )
    with open_regular(target) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES and not is_tokenizer_file(name):
        raise SourceError(
            f"{path} is over {MAX_FILE_BYTES >> 20} MiB, so it could hold weights.", "Move it away."
        )
    # Without zero bytes, UTF-16 and UTF-32 read as ASCII, with a byte order mark or with none.
    # Without its escapes, so does text within JSON.
    if _SECRET.search(_ESCAPED_BREAK.sub(b"\n", data.replace(b"\0", b"")).replace(b"\\", b"")):
        raise SourceError(f"{path} holds keys, which must not ship.", "Move it away.")
    is_exempt = is_tokenizer_file(name) and (".model" in name or len(data) > MAX_FILE_BYTES)
    if not (is_exempt or is_for_people(path)):
        raise SourceError(f"{path} {NOT_FOR_PEOPLE}.", "Move it away.")
