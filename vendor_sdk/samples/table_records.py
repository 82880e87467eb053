"""Records from CSV and TSV. The delimiter is the one that reveals a header of known names."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile, islice

from semiopen.formats.errors import DataError
from semiopen.vendor_sdk.samples.layouts import (
    KNOWN_NAMES,
    LAYOUT_NAMES,
    MMLU_COLUMNS,
    IsItem,
    is_sample,
)
from semiopen.vendor_sdk.samples.place import Place
from semiopen.vendor_sdk.samples.values import Fields, FileRecord, fold, refuse_repeats

_DELIMITERS = ",;\t|"
# Decoding refuses NUL, so this splits nothing.
_NO_DELIMITER = "\0"
_DECLARED_DELIMITER = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_LAST_CELL = re.compile(r'([,;\t|])[ "]*+[A-Da-d][ ",;\t|]*+$', re.MULTILINE)
_HEADER_SEARCH_LINES = 20
_MAX_HEADER_LENGTH = 1 << 16
_QUOTE_HINT = (
    "Put double quotes around each cell that holds a delimiter, a quote or a line break, "
    "and double the quotes inside it."
)


_Rows = list[tuple[Place, list[str]]]


@dataclass(frozen=True)
class Columns:
    """A table's header, or a line that may be one."""

    names: list[str]
    delimiter: str
    line: int = 0  # 0 if the file has no header.
    end: int = 0  # Where the rows begin.
    widest_above: int = 0

    @property
    def known(self) -> int:
        # The option columns A to E are no evidence: single letters are common in data rows.
        return sum(len(name) > 1 for name in KNOWN_NAMES.intersection(self.names))

    @property
    def width(self) -> int:
        return max(index for index, name in enumerate(self.names) if name) + 1


def item_header(text: str, is_item: IsItem) -> Columns | None:
    lines = _first_lines(text, _DELIMITERS, _HEADER_SEARCH_LINES)
    headers = (line for line in lines if is_item(set(line.names)))
    return min(headers, key=lambda header: header.line, default=None)


def looks_like_table(text: str) -> bool:
    """Recognise a table under another extension, such as Excel's "Unicode Text" .txt."""
    # Prose can open with "Text, images and sound", so commas need more evidence than tabs.
    return any(
        header.width > 1 and (header.delimiter == "\t" or KNOWN_NAMES.issuperset(header.names))
        for header in _sample_headers(text, lines=1)
    )


def sample_header(text: str, file: Place) -> Columns:
    # A title can be a known name too, so the fullest header wins, and then the first.
    if headers := list(_sample_headers(text, _HEADER_SEARCH_LINES)):
        return max(headers, key=lambda header: (header.known, -header.line, len(header.names)))
    first_line = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
    raise file.at(first_line).error(
        "is not a header with known column names, and none follows it",
        f"Start the table with a row that names its columns: {LAYOUT_NAMES}.",
    )


def table_records(text: str, header: Columns, file: Place) -> Iterator[FileRecord]:
    refuse_repeats(filter(None, header.names), "column", file.at(header.line))
    return _named(_rows(text, header, file), header)


def headerless_records(text: str, file: Place) -> Iterator[FileRecord] | None:
    """Recognise rows of a question, its choices, and the name of the right choice's column."""
    _, *choices, _ = names = list(MMLU_COLUMNS.order)
    # Without a row that ends in a letter, a large file is not parsed once for each delimiter.
    for delimiter in sorted(set(_LAST_CELL.findall(text)), key=_DELIMITERS.index):
        with suppress(DataError):
            rows = _rows(text, columns := Columns(names, delimiter), file)
            rows = list(dropwhile(lambda row: not "".join(row[1][1:]).strip(), rows))  # Titles.
            answered = sum(fold("".join(cells[len(names) - 1 :])) in choices for _, cells in rows)
            if answered and 2 * answered >= len(rows):
                return _named(rows, columns)
    return None


def _sample_headers(text: str, lines: int) -> Iterator[Columns]:
    declared = _DECLARED_DELIMITER.match(text)
    delimiters = declared[1] if declared and declared[1] != '"' else _DELIMITERS
    for line in _first_lines(text, delimiters, lines + bool(declared)):
        # Below rows as wide as itself, a lone "text" is a cell of a header-less table.
        is_widest = line.widest_above < max(sum(map(bool, line.names)), 2)
        if is_sample(set(line.names)) and (line.known > 1 or is_widest):
            yield line


def _first_lines(text: str, delimiters: str, count: int) -> Iterator[Columns]:
    for delimiter in delimiters:
        widest = 0
        for line in islice(_FILLED_LINE.finditer(text), count):
            start = line[0][:_MAX_HEADER_LENGTH]
            with _field_limit(len(start)):
                cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
            names, number = list(map(fold, cells)), text.count("\n", 0, line.start()) + 1
            yield Columns(names, delimiter, number, line.end() + 1, widest)
            widest = max(widest, sum(map(bool, names)))


def _named(rows: _Rows, header: Columns) -> Iterator[FileRecord]:
    names = header.names[: header.width]
    model = f"the header on line {header.line} has" if header.line else "the other rows have"
    for place, cells in rows:
        if len(names) > 1 and list(map(fold, cells[: len(names)])) == names:
            continue  # Joining files repeats their header.
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise place.error(
                f"has {len(cells)} cell{'s' * (len(cells) != 1)} where {model} {len(names)}",
                f"Give each row one cell for each column. {_QUOTE_HINT}",
            )
        pairs = zip(names, cells, strict=False)
        yield FileRecord(place, Fields([(name, cell) for name, cell in pairs if name]))


def _rows(text: str, header: Columns, file: Place) -> _Rows:
    """Return the rows below the header that are not blank."""
    body = text[header.end :]
    # Spreadsheets quote only their own delimiter, and a single column does not show which it is.
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: _Rows = []
    place = file.at(header.line + 1)
    try:
        with _field_limit(len(body)):
            for cells in reader:
                rows.append((place, cells))
                place = file.at(header.line + reader.line_num + 1)
    except csv.Error as error:
        if "end of data" in str(error):
            raise place.error("has a quoted cell that is never closed", _QUOTE_HINT) from None
        if delimiter != "\t":
            raise place.error("has a cell with text after its closing quote", _QUOTE_HINT) from None
        # Many TSV writers never quote, and then a quote is part of the text.
        lines = enumerate(body.split("\n"), header.line + 1)
        rows = [(file.at(number), line.split("\t")) for number, line in lines]
    return [(place, cells) for place, cells in rows if "".join(cells).strip()]


@contextmanager
def _field_limit(length: int) -> Iterator[None]:
    """Allow cells of this length for a while: the csv module's limit is process-wide."""
    previous = csv.field_size_limit(max(length + 1, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)
