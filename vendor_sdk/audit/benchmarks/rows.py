"""A record of an `--eval` file, and the names under which it may keep a question and its answer."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from semiopen.vendor_sdk.samples.choices import ChoiceFields, Choices, listed, plain
from semiopen.vendor_sdk.samples.layouts import clean
from semiopen.vendor_sdk.samples.place import Place
from semiopen.vendor_sdk.samples.values import spelling

# All these names are plain: they have no spaces or punctuation.
PASSAGES = ("passage", "article", "paragraph", "context")
QUESTIONS = ("question", "questiontext", "questionstem", "stem")
PROMPTS = ("instruction", "problem", "query", "prompt", "input", "text")  # Prose has these too.
ANSWERS = (
    *("gold", "answerkey", "answer", "label"),
    *("correct", "correctanswer", "correctoption", "correctchoice", "answerindex", "answeridx"),
    *("target", "output", "completion", "response"),
)
_MOST = 0.75

_plain = functools.lru_cache(maxsize=256)(plain)


def most(truths: Iterable[object]) -> bool:
    """Judge a file by most of its records, so that a faulty item is reported and hides nothing."""
    found = list(map(bool, truths))
    return bool(found) and sum(found) >= _MOST * len(found)


@dataclass(frozen=True)
class Row:
    place: Place
    fields: dict[str, object]

    def text(self, name: str) -> str:
        if text := self.spelled(self.fields.get(name), name):
            return text
        raise self.place.error(f"has an item with no {name}", "Fill it in or remove the item.")

    def spelled(self, value: object, name: str) -> str:
        if (text := spelling(value)) is not None:
            return clean(text)
        raise self.place.error(f"has an item whose {name} is not text", "Write it as a string.")

    def texts(self, names: Iterable[str]) -> list[str]:
        """Return whatever text there is under these plain names."""
        values = {_plain(name): value for name, value in self.fields.items()}
        found = (clean(spelling(values[name]) or "") for name in names if name in values)
        return list(filter(None, found))

    def answer(self) -> str:
        """A list stays the answer, though an unreadable one, so that no lesser field stands in."""
        values = {_plain(name): value for name, value in self.fields.items()}
        for name in ANSWERS:
            text = spelling(values.get(name))
            if text is None or (text := clean(text)):
                return text or ""
        return ""

    def choices(self, where: str | ChoiceFields) -> tuple[list[str], list[str]]:
        """Return the choices, and their labels if the record has its own."""
        found: Choices | None
        if isinstance(where, str):
            name, found = where, listed(self.fields.get(where))
        else:
            name, found = where.stem or "choices", where.read(self.fields)
        if found is None:
            raise self.place.error(
                f"has an item whose {name} field is not a list of texts",
                'Write it as ["one", "two"], or give each choice a column: A, B and so on.',
            )
        if len(found.labels) not in (0, len(found.texts)):
            raise self.place.error("has more or fewer labels than choices", "Give each one label.")
        return list(map(clean, found.texts)), list(map(clean, found.labels))
