"""From a path to text with LF line ends, or to the reason why the file is not text."""

import re
import warnings

from semiopen.formats.errors import SemiOpenWarning
from semiopen.formats.text import decode, decode_damaged
from semiopen.vendor_sdk.samples.place import Place

_MAX_MEBIBYTES = 64
_MAX_BYTES = _MAX_MEBIBYTES << 20

_SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
_EXPORT = "Export the samples as CSV, JSON Lines or plain text."
_UNPACK = "Decompress it first."
_OTHER_FORMATS = (
    (rb"PK\x03\x04", "an Excel workbook, Word document or zip archive", _EXPORT),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook or Word document", _EXPORT),
    (rb"PAR1[\x00-\x1f]", "a Parquet file", _EXPORT),
    (rb"ARROW1\x00|\xff\xff\xff\xff", "an Arrow file", _EXPORT),
    (rb"%PDF-", "a PDF document", _EXPORT),
    (rb"\{\\rtf", "a rich text document", _EXPORT),
    (rb"\x1f\x8b", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _UNPACK),
    (rb"BZh\d1AY&SY", "compressed with bzip2", _UNPACK),
    (
        rb"version https://git-lfs\.github\.com/spec/",
        "a Git LFS pointer, not the data",
        "Run `git lfs pull` in its repository.",
    ),
)
_PROBE_LENGTH = 1 << 16
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_MARK_AT_LINE_START = re.compile("^\ufeff+", re.MULTILINE)


def read_text(file: Place) -> str:
    data = _read_bytes(file)
    for signature, kind, hint in _OTHER_FORMATS:
        if re.match(signature, data):
            raise file.error(f"is {kind}", hint)
    text = decode(data)
    if text is None or "\0" in text:
        text = _as_unmarked_utf16(data) or _as_damaged(data, file)
    _refuse_binary(text, file)
    # Joining files leaves their marks on inner lines, and DOS `copy` appends Ctrl-Z.
    return _MARK_AT_LINE_START.sub("", with_lf(text)).removesuffix("\x1a")


def with_lf(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(file: Place) -> bytes:
    try:
        with file.path.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise file.error("does not exist", "Check the path.") from None
    except IsADirectoryError:
        raise file.error("is a folder", "Name the files inside it.") from None
    except OSError as error:
        raise file.error(
            f"cannot be read: {error.strerror}", "Check the path and its permissions."
        ) from None
    if len(data) > _MAX_BYTES:
        raise file.error(
            f"is larger than the limit of {_MAX_MEBIBYTES} MiB",
            "Copy a few thousand samples into a smaller file.",
        )
    return data


def _as_unmarked_utf16(data: bytes) -> str | None:
    for encoding in ("utf_16_le", "utf_16_be"):
        text = decode(data, [encoding]) or ""
        # Almost any bytes are valid UTF-16, but a wrong reading has no blanks and no Latin letters.
        probe = text[:_PROBE_LENGTH]
        is_latin = 2 * sum(letter <= "\xff" for letter in probe) > len(probe)
        if (is_latin or probe.count(" ") + probe.count("\n") >= 2) and "\0" not in text:
            return text
    return None


def _as_damaged(data: bytes, file: Place) -> str:
    lossy = decode_damaged(data, "replace")
    _refuse_binary(lossy, file)
    try:
        return decode_damaged(data, "surrogatepass")
    except UnicodeDecodeError as error:
        encoding, before = error.encoding.upper(), decode_damaged(data[: error.start], "replace")
    place = file.at(with_lf(before).count("\n") + 1)
    # Valid UTF-8 beside the faults means mixed encodings, and a run of faults a non-Latin script.
    is_western = lossy.replace("\ufffd", "").isascii() and "\ufffd" * 4 not in lossy
    western = decode(data, ["cp1252"]) if encoding == "UTF-8" and is_western else None
    if western is None:
        raise place.error(f"is not valid {encoding}", _SAVE_AS_UTF8)
    # No test tells Windows-1252 from its Central European or Turkish siblings, so say so.
    warnings.warn(
        f"{place} is not valid UTF-8, so the file was read as Windows-1252, which gets accents "
        f"wrong outside Western European languages. {_SAVE_AS_UTF8}",
        SemiOpenWarning,
        stacklevel=1,
    )
    return western


def _refuse_binary(text: str, file: Place) -> None:
    probe = text[:_PROBE_LENGTH]
    hint = "Export the samples as CSV, JSON Lines or plain text, in UTF-8."
    if len(_CONTROL.findall(probe)) > max(2, len(probe) // 20):
        raise file.error("is binary, or text in an unknown encoding", hint)
    if "\0" in text:
        line = with_lf(text[: text.index("\0")]).count("\n") + 1
        raise file.at(line).error("holds a NUL byte, so the file is binary or damaged", hint)
