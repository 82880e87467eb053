"""Records from JSON and JSON Lines, which are both read as a sequence of JSON values."""

import json
import re
from collections.abc import Iterable, Iterator

from semiopen.vendor_sdk.samples.chat_messages import is_conversation
from semiopen.vendor_sdk.samples.layouts import CHAT_NAMES, KNOWN_NAMES, IsItem, is_sample
from semiopen.vendor_sdk.samples.place import Place, name_list
from semiopen.vendor_sdk.samples.values import DECODER, Fields, FileRecord, fold

# Prose can open with a bracket and a quotation too, but does not go on as a list would.
_OPENING = re.compile(
    r"""\s*+ (?: (?:\[\s*+)*+ \{ \s*+ "[^"\n]*+" \s*+ :
             | \[ \s*+ "(?:[^"\\\n]|\\.)*+" \s*+
               (?: ,\s*+(?:["\[\]{\d]|\Z) | \][ \t]*+(?:\n|\Z) | \Z )
             )""",
    re.VERBOSE,
)
_TOKEN = re.compile(r"\S|\Z")
# Only for text that has been parsed once, where the punctuation is known to be in place.
_CHILD = re.compile(r"[^\s,:]")


def looks_like_json(text: str) -> bool:
    return _OPENING.match(text) is not None


def json_records(text: str, file: Place, is_item: IsItem | None) -> Iterator[FileRecord]:
    values = list(_top_level_values(text, file))
    if len(values) == 1:
        start, value = values[0]
        if isinstance(value, Fields) and (index := _wrapped_list(value, file, is_item)) is not None:
            # An object's children alternate between names and values.
            start, value = list(_children(text, start))[2 * index + 1]
        if isinstance(value, list) and not is_conversation(value):
            return _placed(_children(text, start), text, file)
        values = [(start, value)]
    return _placed(values, text, file)


def _top_level_values(text: str, file: Place) -> Iterator[tuple[int, object]]:
    end = 0
    while (token := _TOKEN.search(text, end)) and token.group():
        start = token.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _place_of_fault(error, start, file).error(
                f"is not valid JSON: {_cause(error)}",
                "Mend it there. JSON needs double quotes and has no comments or trailing commas.",
            ) from None
        except RecursionError:
            raise file.at(text.count("\n", 0, start) + 1).error(
                "starts a JSON value that is nested too deeply",
                'Write flat records, such as {"text": "..."}.',
            ) from None
        yield start, value


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    return not error.doc[error.pos :].strip()


def _place_of_fault(error: json.JSONDecodeError, start: int, file: Place) -> Place:
    # The parser notices an unclosed JSON Lines record only where the next one begins.
    before = error.doc[start : error.pos].rstrip()
    is_one_line = "\n" not in before and len(before) > 1
    if is_one_line or _is_cut_short(error):
        return file.at(error.doc.count("\n", 0, start + len(before)) + 1)
    return file.at(error.lineno)


def _cause(error: json.JSONDecodeError) -> str:
    if _is_cut_short(error) or error.msg.startswith("Unterminated"):
        return "the file ends in the middle of a value"
    if error.msg.startswith("Invalid control"):
        return "a string is left open or holds a raw tab or line break"
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "it has a comment"
    if "trailing comma" in error.msg or (before.endswith(",") and rest[0] in "]}"):
        return "a comma comes before a closing bracket"
    return error.msg[0].lower() + error.msg[1:]


def _wrapped_list(document: Fields, file: Place, is_item: IsItem | None) -> int | None:
    """Return the index of the member that holds the records, or None if this is a record."""
    lists = {
        fold(name): (index, value)
        for index, (name, value) in enumerate(document.pairs)
        if isinstance(value, list) and value
    }
    if not lists or (is_item and is_item(document.names())):
        return None  # An item's list holds its choices.
    if is_sample(document.names()):
        lists = {name: member for name, member in lists.items() if _holds_records(name, member[1])}
        if lists and is_sample(document.names() - lists.keys()):
            raise file.error(
                f"could be one record or a list of records{name_list(lists)}",
                "Save the records as a plain JSON list.",
            )
    elif document.names() & KNOWN_NAMES - lists.keys():
        return None  # A record that lacks a field, which the layouts will report.
    if not lists:
        return None
    document.by_name(file)
    if len(lists) > 1:
        raise file.error(
            f"holds more than one list{name_list(lists)}",
            "Keep one list, with a record for each sample.",
        )
    ((index, _),) = lists.values()
    return index


def _holds_records(name: str, items: list[object]) -> bool:
    first = items[0]
    if name == "instances" or is_conversation(items):
        return False
    if isinstance(first, Fields):
        return is_sample(first.names())
    return name == "text" or (name in CHAT_NAMES and isinstance(first, list))


def _children(text: str, start: int) -> Iterator[tuple[int, object]]:
    """Yield what is inside the list or object at `start`, with offsets, which json discards."""
    end = start + 1
    while (token := _CHILD.search(text, end)) and token.group() not in "]}":
        value, end = DECODER.raw_decode(text, token.start())
        yield token.start(), value


def _placed(values: Iterable[tuple[int, object]], text: str, file: Place) -> Iterator[FileRecord]:
    line, counted = 1, 0
    for start, value in values:
        line += text.count("\n", counted, start)
        counted = start
        yield FileRecord(file.at(line), value)
