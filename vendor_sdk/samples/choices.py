"""Where a record keeps a question's choices, under whatever names its author gave them."""

import ast
import functools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from string import ascii_lowercase
from typing import NamedTuple

from semiopen.vendor_sdk.samples.values import DECODER, Fields, fold, spelling

_CERTAIN = re.compile(r"(answer|multiple|mc)?(choice|option|alternative|opt)s?")
_POSSIBLE = re.compile(r"\w*(answers|candidates)")
_WRONG = re.compile(r"distractors?|(incorrect|wrong)(answer|option|choice)s?")
_NUMBERS = [str(n) for n in range(27)]
_SERIES = (ascii_lowercase, _NUMBERS, _NUMBERS[1:])


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # Empty unless the record has its own.


class ChoiceFields(NamedTuple):
    """One field that lists choices, or a series such as `Option A` and `Option B`."""

    stem: str  # The plain name, without a series' letter or number.
    names: list[str]
    labels: list[str]  # The series' letters or numbers.

    @property
    def is_certain(self) -> bool:
        """Other names, such as `answers`, can also stand for several right answers."""
        return bool(_CERTAIN.fullmatch(self.stem)) or self.is_bare or self.lacks_answer

    @property
    def is_bare(self) -> bool:
        return not self.stem and self.labels[0] == "a"

    @property
    def lacks_answer(self) -> bool:
        return bool(_WRONG.fullmatch(self.stem))

    def read(self, fields: Mapping[str, object]) -> Choices | None:
        if not self.labels:
            return listed(fields.get(self.names[0]))
        if (texts := _texts(fields.get(name) for name in self.names)) is None:
            return None
        while texts and not texts[-1].strip():
            texts.pop()  # A table has the columns of its longest question.
        return Choices(texts, self.labels[: len(texts)])


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", fold(name))


@functools.lru_cache(maxsize=64)  # The records of a file mostly have the same names.
def choice_fields(names: tuple[str, ...]) -> list[ChoiceFields]:
    """Return the fields that may hold choices, the likeliest first."""
    spelled = {plain(name): name for name in names}
    found = []
    for key, name in spelled.items():
        if key.endswith("s") and any(kind.fullmatch(key) for kind in (_CERTAIN, _POSSIBLE, _WRONG)):
            found.append(ChoiceFields(key, [name], []))
        for series in _SERIES:
            stem = key[:-1]
            if key[-1:] != series[0] or (series[0] == "1" and f"{stem}0" in spelled):
                continue
            keys = list(takewhile(spelled.__contains__, (stem + label for label in series)))
            if len(keys) > 1:
                labels = list(series[: len(keys)])
                found.append(ChoiceFields(stem, [spelled[key] for key in keys], labels))
    return sorted(found, key=lambda each: (not each.is_certain, each.lacks_answer))


def listed(value: object) -> Choices | None:
    """Read the choices that one field holds, or return None if it holds something else."""
    if isinstance(value, str):
        value = _parsed_cell(value)
    labels: object = []
    if isinstance(value, Fields):
        members = _members(value)
        if members and all(len(name) == 1 for name in members):
            labels = sorted(name for name in members if members[name] is not None)
            value = [members[name] for name in labels]
        else:
            value, labels = members.get("text"), members.get("label", [])
    elif isinstance(value, list) and all(isinstance(entry, Fields) for entry in value):
        entries = list(map(_members, value))
        value = [entry.get("text") for entry in entries]
        labels = [entry["label"] for entry in entries if "label" in entry]
    if not (isinstance(value, list) and isinstance(labels, list)):
        return None
    texts, marks = _texts(value), _texts(labels)
    return None if texts is None or marks is None else Choices(texts, marks)


def _members(value: Fields) -> dict[str, object]:
    """A name that is given twice leaves no members, so that neither value is taken on a guess."""
    members = {fold(name): member for name, member in value.pairs}
    return members if len(members) == len(value.pairs) else {}


def _texts(values: Iterable[object]) -> list[str] | None:
    spelled = list(map(spelling, values))
    return None if None in spelled else [text or "" for text in spelled]


def _parsed_cell(cell: str) -> object:
    with suppress(ValueError, RecursionError):
        return DECODER.decode(cell)
    # pandas writes a list as Python does. NumPy leaves out the commas, and Python would then
    # join the strings, which the check for two or more choices catches.
    try:
        return DECODER.decode(json.dumps(ast.literal_eval(cell)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
