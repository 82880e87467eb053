"""Records from CSV and TSV. The delimiter is the one that reveals a header of known names."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from semiopen.vendor_sdk.samples._layouts import KNOWN_NAMES, LAYOUT_NAMES, has_layout
from semiopen.vendor_sdk.samples._place import Place
from semiopen.vendor_sdk.samples._values import Fields, Record, fold, refuse_repeats

_DELIMITERS = ",;\t|"
# Decoding refuses NUL, so this splits nothing.
_NO_DELIMITER = "\0"
_DECLARED_DELIMITER = re.compile(r'\s*"?sep=(.)', re.IGNORECASE)
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_HEADER_SEARCH_LINES = 20
_MAX_HEADER_LENGTH = 1 << 16
_QUOTE_HINT = (
    "Put double quotes around each cell that holds a delimiter, a quote or a line break, "
    "and double the quotes inside it."
)


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line: int
    end: int

    @property
    def known(self) -> int:
        # The option columns A to E are no evidence: single letters are common in data rows.
        return sum(len(name) > 1 for name in KNOWN_NAMES.intersection(self.names))

    @property
    def width(self) -> int:
        return max(index for index, name in enumerate(self.names) if name) + 1


def looks_like_table(text: str) -> bool:
    """Recognise a table under another extension, such as Excel's "Unicode Text" .txt."""
    # Prose can open with "Text, images and sound", so commas need more evidence than tabs.
    return any(
        header.width > 1 and (header.delimiter == "\t" or KNOWN_NAMES.issuperset(header.names))
        for header in _possible_headers(text, lines=1)
    )


def table_records(text: str, file: Place) -> Iterator[Record]:
    # A title can be a known name too, so the fullest header wins, and then the first.
    header = max(
        _possible_headers(text, _HEADER_SEARCH_LINES),
        key=lambda header: (header.known, -header.line, len(header.names)),
        default=None,
    )
    if header is None:
        first_line = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
        raise file.at(first_line).error(
            "is not a header with known column names, and none follows it",
            f"Start the table with a row that names its columns: {LAYOUT_NAMES}.",
        )
    refuse_repeats(filter(None, header.names), "column", file.at(header.line))
    names = header.names[: header.width]
    for place, cells in _body_rows(text[header.end :], header, file):
        is_repeated_header = len(names) > 1 and list(map(fold, cells[: len(names)])) == names
        if is_repeated_header or not "".join(cells).strip():
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise place.error(
                f"has {len(cells)} cell{'s' * (len(cells) != 1)} where the header on line "
                f"{header.line} has {len(names)}",
                f"Give each row one cell for each column. {_QUOTE_HINT}",
            )
        pairs = zip(names, cells, strict=False)
        yield Record(place, Fields([(name, cell) for name, cell in pairs if name]))


def _possible_headers(text: str, lines: int) -> Iterator[_Header]:
    declared = _DECLARED_DELIMITER.match(text)
    delimiters = declared[1] if declared and declared[1] != '"' else _DELIMITERS
    for delimiter in delimiters:
        widest_title = 0
        for line in islice(_FILLED_LINE.finditer(text), lines + bool(declared)):
            cells = _line_cells(line[0][:_MAX_HEADER_LENGTH], delimiter)
            names = [fold(cell) for cell in cells]
            filled = sum(map(bool, names))
            if has_layout(set(names)):
                number = text.count("\n", 0, line.start()) + 1
                header = _Header(names, delimiter, number, line.end() + 1)
                # Below rows as wide as itself, a lone "text" is a cell of a header-less table.
                if header.known > 1 or widest_title < max(filled, 2):
                    yield header
            widest_title = max(widest_title, filled)


def _line_cells(line: str, delimiter: str) -> list[str]:
    with _field_limit(len(line)):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _body_rows(body: str, header: _Header, file: Place) -> list[tuple[Place, list[str]]]:
    # Spreadsheets quote only their own delimiter, and a single column does not show which it is.
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[tuple[Place, list[str]]] = []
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
        return [(file.at(number), line.split("\t")) for number, line in lines]
    return rows


@contextmanager
def _field_limit(length: int) -> Iterator[None]:
    """Allow cells of this length for a while: the csv module's limit is process-wide."""
    previous = csv.field_size_limit(max(length + 1, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)
