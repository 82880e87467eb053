"""The path from files to samples: decode, pick the container, then read each record."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from semiopen.vendor_sdk.samples._decoding import read_text
from semiopen.vendor_sdk.samples._json import json_records, looks_like_json
from semiopen.vendor_sdk.samples._layouts import record_samples
from semiopen.vendor_sdk.samples._place import Place
from semiopen.vendor_sdk.samples._tables import looks_like_table, table_records
from semiopen.vendor_sdk.samples._values import Record

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
# A pipe has no suffix.
_TEXT_SUFFIXES = {".txt", ".text", ".md", ""}
_CODE_FENCE = re.compile(r"(\s*+)```\w*+(\n.*\n)```\s*+", re.DOTALL)


def read_samples(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Return the samples in text, JSON, JSON Lines, CSV or TSV files, in order.

    A record's parts are stripped and joined with newlines, so the same content gives the same
    strings in any container. Raises `DataError` for a file that is unreadable, ambiguous, over
    64 MiB or without samples, and warns when a file is read as Windows-1252.
    """
    if isinstance(paths, str | os.PathLike):
        raise TypeError("read_samples takes a list of paths, not one path.")
    return [sample for path in paths for sample in _file_samples(Place(Path(path)))]


def _file_samples(file: Place) -> list[str]:
    text = read_text(file)
    if not text.strip():
        raise file.error("is empty", "Add samples to it or leave it out.")
    samples = [sample for record in _records(text, file) for sample in record_samples(record)]
    if not samples:
        raise file.error("holds no samples", "Add samples to it or leave it out.")
    return samples


def _records(text: str, file: Place) -> Iterable[Record]:
    suffix = file.path.suffix.lower()
    if suffix not in _TEXT_SUFFIXES and (fenced := _CODE_FENCE.fullmatch(text)):
        # Data pasted from a chat keeps its Markdown fence. Line numbers stay as they were.
        text = fenced[1] + fenced[2]
    if suffix in _JSON_SUFFIXES or looks_like_json(text):
        return json_records(text, file)
    if suffix in _TABLE_SUFFIXES or looks_like_table(text):
        return table_records(text, file)
    if suffix in _TEXT_SUFFIXES:
        # Not splitlines(), which also breaks at form feeds and Unicode separators.
        return (Record(file, line) for line in text.split("\n"))
    raise file.error(
        "is not in a known format",
        "Use a .txt, .json, .jsonl, .csv or .tsv file; .txt is read as one sample per line.",
    )
