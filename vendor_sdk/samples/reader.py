"""From a user's file to its records, whichever container holds them, and on to samples."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from semiopen.formats.errors import DataError
from semiopen.vendor_sdk.samples.decoding import read_text
from semiopen.vendor_sdk.samples.json_records import json_records, looks_like_json
from semiopen.vendor_sdk.samples.layouts import IsItem, samples_of
from semiopen.vendor_sdk.samples.place import Place
from semiopen.vendor_sdk.samples.table_records import (
    headerless_records,
    item_header,
    looks_like_table,
    sample_header,
    table_records,
)
from semiopen.vendor_sdk.samples.values import Fields, FileRecord

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
# A pipe has no suffix.
_TEXT_SUFFIXES = {".txt", ".text", ".md", ""}
_CODE_FENCE = re.compile(r"(\s*+)```\w*+(\n.*\n)```\s*+", re.DOTALL)


def read_samples(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Read text samples from files, as the `--data` option does.

    A line of a text file is one sample. So is a record of a JSON file or a row of a table, whose
    fields (such as `prompt` and `completion`) are stripped and joined with newlines. A file that
    is read as Windows-1252 gives a `SemiOpenWarning`, because its accents may be wrong.

    Args:
        paths: This is a list of text, JSON, JSON Lines, CSV or TSV files, of up to 64 MiB each.

    Returns:
        The list holds the samples of all the files in order, and keeps repeats.

    Raises:
        DataError: A file is unreadable, ambiguous, too large or without samples. The message
            names the file, the line and the cause.
    """
    if isinstance(paths, str | os.PathLike):
        raise TypeError("read_samples takes a list of paths, not one path.")
    return [text for path in map(Path, paths) for text in samples_of(records(path), Place(path))]


def records(path: Path, is_item: IsItem | None = None) -> Iterable[FileRecord]:
    """Read a file once, since it may be a pipe, and return its records with their lines.

    The layouts of text samples are always known. `is_item` adds those of a benchmark's items,
    which come first.
    """
    file = Place(path)
    text = read_text(file)
    if not text.strip():
        raise file.error("is empty", "Add samples to it or leave it out.")
    if path.suffix.lower() not in _TEXT_SUFFIXES and (fenced := _CODE_FENCE.fullmatch(text)):
        # Data pasted from a chat keeps its Markdown fence. Line numbers stay as they were.
        text = fenced[1] + fenced[2]
    if looks_like_json(text):
        return json_records(text, file, is_item)
    if is_item and (header := item_header(text, is_item)):
        return table_records(text, header, file)
    is_lines = not is_item and path.suffix.lower() in _TEXT_SUFFIXES  # Each is a whole sample.
    if not is_lines and (rows := headerless_records(text, file)):
        # A table of samples can end in a column of letters too.
        with suppress(DataError):
            if any(isinstance(record.value, Fields) for record in _by_suffix(text, file, is_item)):
                return _by_suffix(text, file, is_item)
        return rows
    return _by_suffix(text, file, is_item)


def _by_suffix(text: str, file: Place, is_item: IsItem | None) -> Iterable[FileRecord]:
    suffix = file.path.suffix.lower()
    if suffix in _JSON_SUFFIXES:
        return json_records(text, file, is_item)
    if suffix in _TABLE_SUFFIXES or looks_like_table(text):
        return table_records(text, sample_header(text, file), file)
    if suffix in _TEXT_SUFFIXES:
        # Not splitlines(), which also breaks at form feeds and Unicode separators.
        return (FileRecord(file, line) for line in text.split("\n"))
    raise file.error(
        "is not in a known format",
        "Use a .txt, .json, .jsonl, .csv or .tsv file; .txt is read as one sample per line.",
    )
