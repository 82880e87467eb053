"""From a question and its answer, in whichever way that is written, to an item to score."""

import re
from string import ascii_uppercase
from typing import NamedTuple

from semiopen.vendor_sdk.audit.benchmarks.file_benchmark import Item
from semiopen.vendor_sdk.audit.benchmarks.rows import Row

YES_NO = ["no", "yes"]
_LABEL = re.compile(
    r"(?:(?:option|choice|answer)[ _]?)?\(?([a-z]|\d+(?=\)?$))(?:[.):](?:\s.*)?)?", re.I | re.S
)


class Question(NamedTuple):
    parts: list[str]
    prompt: str
    choices: list[str]
    labels: list[str]
    by_letter: bool = False  # The prompt lists the choices, and the model answers with a letter.
    by_text: bool = False  # The file had no order of choices, so the answer is no letter or index.


def label_in(answer: str) -> str:
    """Return the label of an answer such as `b`, `(B)`, `Option 2` or `B. fog`, or else ""."""
    found = _LABEL.fullmatch(answer.removesuffix(".0"))
    return found[1].upper() if found else ""


def truth_in(answer: str) -> int | None:
    word = answer.casefold().removesuffix(".0").removesuffix(".")
    pairs = (("no", "yes"), ("false", "true"), ("0", "1"), ("n", "y"), ("f", "t"))
    return next((pair.index(word) for pair in pairs if word in pair), None)


def _positions(answer: str, question: Question) -> list[int | None]:
    """Return the choice that the answer names in each of the ways that it can be read."""
    count = len(question.choices)
    letters, labels = list(ascii_uppercase[:count]), [label.upper() for label in question.labels]
    readings = (
        (answer.upper().removesuffix(".0"), labels or letters),
        (answer.removesuffix(".0"), [str(n) for n in range(count)]),
        (answer, question.choices),
        (label_in(answer), labels or letters),
        (label_in(answer), letters),
        (answer.casefold(), [choice.casefold() for choice in question.choices]),
    )
    found = [options.index(given) if given in options else None for given, options in readings]
    found.append(truth_in(answer) if question.choices == YES_NO else None)
    return [question.choices.index(answer)] * len(found) if question.by_text else found


def choice_items(asked: list[Question], rows: list[Row], answers: list[Row]) -> list[Item]:
    # "2" can be a label, an index or a choice, so the whole file has to follow one reading.
    readings = zip(*map(_positions, map(Row.answer, answers), asked), strict=True)
    positions = min(readings, key=lambda reading: reading.count(None))
    items = []
    for question, row, source, position in zip(asked, rows, answers, positions, strict=True):
        count = len(question.choices)
        if not 2 <= count <= len(ascii_uppercase) or not all(question.choices):
            raise row.place.error(
                "has an empty choice, or fewer than 2 or more than 26 choices",
                'Write the choices as a list, such as ["one", "two"].',
            )
        if not source.answer():
            raise source.place.error(
                "has a multiple-choice item with no answer",
                "Give one, as text or a number, in a field named gold, answer, answerKey or label. "
                "Published test splits often have none: use the validation split.",
            )
        if position is None:
            raise source.place.error(
                f"has an answer that is none of the item's {count} choices",
                "Write every answer in the same way: as an index from 0, a letter or the text.",
            )
        shown = ascii_uppercase[:count] if question.by_letter else question.choices
        texts = [*question.parts, "\n".join([*question.parts, *question.choices])]
        items.append(Item(question.prompt, [f" {text}" for text in shown], position, texts))
    return items
