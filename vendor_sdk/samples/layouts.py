"""Which fields of a record hold its text, and how they become one string."""

import json
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from semiopen.formats.text import mend_surrogates
from semiopen.vendor_sdk.samples.chat_messages import is_conversation, message_texts
from semiopen.vendor_sdk.samples.choices import choice_fields
from semiopen.vendor_sdk.samples.decoding import with_lf
from semiopen.vendor_sdk.samples.place import Place, name_list
from semiopen.vendor_sdk.samples.values import DECODER, Fields, FileRecord, spelling


@dataclass(frozen=True)
class Layout:
    """The names of a record's fields, in order. In a pattern, "?" marks an optional one."""

    order: tuple[str, ...]
    required: frozenset[str]

    @classmethod
    def of(cls, pattern: str) -> "Layout":
        names = pattern.split()
        required = frozenset(name for name in names if not name.endswith("?"))
        return cls(tuple(name.removesuffix("?") for name in names), required)


# Both halves of a pair are required, so that a misspelt name is reported instead of costing half
# of every sample.
_LAYOUTS = tuple(
    Layout.of(pattern)
    for pattern in (
        "text",
        "system? instruction input? context? output",
        "system? instruction input? context? response",
        "system? input output",
        "system? prompt completion",
        "system? prompt response",
        "system? context? question choices? a? b? c? d? e? answer",
        "system? context? question response",
        "system? query choices",
        "system? messages",
        "system? conversations",
        "system? conversation",
    )
)
CHAT_NAMES = frozenset({"messages", "conversations", "conversation"})
KNOWN_NAMES = frozenset({"instances", *(name for layout in _LAYOUTS for name in layout.order)})
LAYOUT_NAMES = "text; instruction, input, output; prompt, completion; question, answer; or messages"

MMLU_COLUMNS = Layout.of("question a b c d answer")
IsItem = Callable[[Set[str]], bool]  # Whether these are the names of a benchmark's item.


def fits(names: Set[str], layouts: Iterable[Layout]) -> bool:
    return any(layout.required <= names for layout in layouts)


def is_sample(names: Set[str]) -> bool:
    return {"instruction", "instances"} <= names or fits(names, _LAYOUTS)


def samples_of(records: Iterable[FileRecord], file: Place) -> list[str]:
    if samples := [sample for record in records for sample in record_samples(record) if sample]:
        return samples
    raise file.error("holds no samples", "Add samples to it or leave it out.")


def record_samples(record: FileRecord) -> list[str]:
    value, place = record.value, record.place
    if isinstance(value, Fields):
        return [_sample(fields, place) for fields in _instances(value.by_name(place), place)]
    if isinstance(value, list) and (not value or is_conversation(value)):
        return [_join(message_texts(value, place))]
    if isinstance(value, str | None):
        return [clean(value or "")]
    raise place.error(
        "has a record that is not a string, an object or a list of messages",
        'Write each record as an object, such as {"text": "..."}.',
    )


def _instances(fields: dict[str, object], place: Place) -> list[dict[str, object]]:
    if "instruction" not in fields or not fields.get("instances"):
        return [fields]
    shared = [pair for pair in fields.items() if pair[0] != "instances"]
    expanded = []
    for instance in _as_list("instances", fields["instances"], place):
        if not isinstance(instance, Fields):
            raise place.error(
                "has an instance that is not an object",
                'Write each instance as {"input": "...", "output": "..."}.',
            )
        expanded.append(Fields(shared + instance.pairs).by_name(place))
    return expanded


def _sample(fields: dict[str, object], place: Place) -> str:
    layouts = [layout for layout in _LAYOUTS if layout.required <= fields.keys()]
    if not layouts and any(fields.values()):
        raise place.error(
            f"has a record whose keys{name_list(fields)} match no known layout",
            f"Use one of these sets of names: {LAYOUT_NAMES}.",
        )
    if "question" in fields:
        fields = _with_choices(fields)
    readings = _distinct([_reading(layout, fields, place) for layout in layouts])
    if len(readings) > 1:
        rivals = " and".join(name_list(reading) for reading in readings)
        raise place.error(
            f"has a record that fits competing layouts,{rivals}",
            "Keep the fields of one layout, and remove or rename the others.",
        )
    return _join(part for reading in readings for parts in reading.values() for part in parts)


def _with_choices(fields: dict[str, object]) -> dict[str, object]:
    """Put a question's choices under the name that its layout knows."""
    for where in choice_fields(tuple(fields)):
        found = where.read(fields) if where.is_certain and not where.lacks_answer else None
        if found and len(found.texts) > 1:
            others = {name: value for name, value in fields.items() if name not in where.names}
            return others | {"choices": found.texts}
    return fields


def _reading(layout: Layout, fields: dict[str, object], place: Place) -> dict[str, list[str]]:
    """Map each field of the layout that holds any text to its parts."""
    reading = {}
    for name in layout.order:
        parts = [part for part in map(clean, _parts(name, fields.get(name), place)) if part]
        if parts:
            reading[name] = parts
    return reading


def _distinct(readings: list[dict[str, list[str]]]) -> list[dict[str, list[str]]]:
    """Drop the readings that hold nothing beyond another one."""
    kept: list[dict[str, list[str]]] = []
    for reading in sorted(readings, key=len, reverse=True):
        if not any(reading.keys() <= other.keys() for other in kept):
            kept.append(reading)
    if len(kept) == 2:
        # Alpaca as published has a `text` field that is its other fields inside a template.
        for rendered, source in (kept, kept[::-1]):
            if "text" in rendered and all(
                part in rendered["text"][0] for parts in source.values() for part in parts
            ):
                return [source]
    return kept


def _parts(name: str, value: object, place: Place) -> Iterable[str]:
    if value is None or value == []:
        return []
    if name in CHAT_NAMES:
        return message_texts(_as_list(name, value, place), place)
    if isinstance(value, list):
        if is_conversation(value):
            return message_texts(value, place)
        if name == "choices":
            return [_scalar(name, choice, place) for choice in value]
    return [_scalar(name, value, place)]


def _scalar(name: str, value: object, place: Place) -> str:
    if value is not None and (text := spelling(value)) is not None:
        return text
    raise place.error(
        f"has a record whose {name} field is not text",
        "Write one record for each sample, with a string in that field.",
    )


def _as_list(name: str, value: object, place: Place) -> list[object]:
    """Accept a list, or a string of JSON, which is how a table cell holds one."""
    if isinstance(value, str):
        try:
            value = DECODER.decode(value.strip() or "[]")
        except (json.JSONDecodeError, RecursionError):
            value = None
    if not isinstance(value, list):
        raise place.error(
            f"has a record whose {name} field is not a JSON list",
            "Write it as a list of objects, with double quotes around names and strings.",
        )
    return value


def _join(parts: Iterable[str]) -> str:
    return "\n".join(part for part in map(clean, parts) if part)


def clean(part: str) -> str:
    return with_lf(mend_surrogates(part)).strip()  # Tokenizers reject surrogates.
