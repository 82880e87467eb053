"""From a path to text with LF line ends, or to the reason why the file is not text."""

import codecs
import os
import re
import warnings

from semiopen.formats.errors import SemiOpenWarning
from semiopen.vendor_sdk.samples._place import Place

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
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32LE"),
    (codecs.BOM_UTF32_BE, "UTF-32BE"),
    (codecs.BOM_UTF16_LE, "UTF-16LE"),
    (codecs.BOM_UTF16_BE, "UTF-16BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)
_PROBE_LENGTH = 1 << 16
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
# A UTF-8 sequence means mixed encodings; a run of high bytes means a non-Latin script.
_NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x80-\xff]{4}")
_MARK_AT_LINE_START = re.compile("^\ufeff+", re.MULTILINE)


def read_text(file: Place) -> str:
    data = _read_bytes(file)
    for signature, kind, hint in _OTHER_FORMATS:
        if re.match(signature, data):
            raise file.error(f"is {kind}", hint)
    # Joining files leaves their marks on inner lines, and DOS `copy` appends Ctrl-Z.
    return _MARK_AT_LINE_START.sub("", with_lf(_decode(data, file))).removesuffix("\x1a")


def with_lf(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(file: Place) -> bytes:
    try:
        with file.path.open("rb") as stream:
            # A pipe reports no size, so the read is capped as well.
            if os.fstat(stream.fileno()).st_size <= _MAX_BYTES:
                data = stream.read(_MAX_BYTES + 1)
                if len(data) <= _MAX_BYTES:
                    return data
    except FileNotFoundError:
        raise file.error("does not exist", "Check the path.") from None
    except IsADirectoryError:
        raise file.error("is a folder", "Name the files inside it.") from None
    except OSError as error:
        raise file.error(
            f"cannot be read: {error.strerror}", "Check the path and its permissions."
        ) from None
    raise file.error(
        f"is larger than the limit of {_MAX_MEBIBYTES} MiB",
        "Copy a few thousand samples into a smaller file.",
    )


def _decode(data: bytes, file: Place) -> str:
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    encoding = marked or _unmarked_utf16(data[:_PROBE_LENGTH]) or "UTF-8"
    _refuse_binary(data.decode(encoding, "replace"), file)
    try:
        return data.decode(encoding, "surrogatepass")
    except UnicodeDecodeError as error:
        before = with_lf(data[: error.start].decode(encoding, "replace"))
    place = file.at(before.count("\n") + 1)
    western = _as_windows_1252(data) if not marked and encoding == "UTF-8" else None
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


def _unmarked_utf16(probe: bytes) -> str | None:
    """Find the byte order in which the zero bytes are the high halves of ASCII characters."""
    for encoding, high, low in (
        ("UTF-16LE", probe[1::2], probe[::2]),
        ("UTF-16BE", probe[::2], probe[1::2]),
    ):
        if high.count(0) <= 2 * low.count(0):
            continue
        text = probe.decode(encoding, "replace")
        # One stray NUL in a UTF-8 file must not be enough.
        if 2 * high.count(0) > len(high) or text.count(" ") + text.count("\n") >= 2:
            return encoding
    return None


def _refuse_binary(text: str, file: Place) -> None:
    probe = text[:_PROBE_LENGTH]
    hint = "Export the samples as CSV, JSON Lines or plain text, in UTF-8."
    if len(_CONTROL.findall(probe)) > max(2, len(probe) // 20):
        raise file.error("is binary, or text in an unknown encoding", hint)
    if "\0" in text:
        line = with_lf(text[: text.index("\0")]).count("\n") + 1
        raise file.at(line).error("holds a NUL byte, so the file is binary or damaged", hint)


def _as_windows_1252(data: bytes) -> str | None:
    if _NOT_WESTERN.search(data):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None
