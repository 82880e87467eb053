"""Finds multiple-choice questions that are written out as text, and so pass for samples."""

import re
from itertools import pairwise

from semiopen.vendor_sdk.audit.benchmarks.answers import label_in
from semiopen.vendor_sdk.audit.benchmarks.rows import QUESTIONS, Row, most
from semiopen.vendor_sdk.samples.place import Place

_MARK = r"\(?([A-Ja-j])(?:\)|[.:](?=\s))"
_MARKS = (re.compile(rf"^[ \t]*+{_MARK}", re.MULTILINE), re.compile(rf"(?<=\s){_MARK}"))
_ANSWER = re.compile(r"\b(?:the )?(?:correct )?answer(?: is:?|:)", re.IGNORECASE)
_CHOICE_LINE = re.compile(r"\(?([A-Ja-j])(?:\)|\.\s)")
_TABLE_LINE = re.compile(r"""([,;\t|])\s*"?[A-J]"?$""")
_HINT = (
    "Give each question a record or row with the fields question, choices and answer, "
    "or the columns question, A, B, C, D and answer."
)


def written_rows(samples: list[tuple[Place, str]]) -> list[Row]:
    """Return a row for each sample if most are a question with its lettered choices."""
    found = [(place, _fields(sample)) for place, sample in samples]
    if not most(fields for _, fields in found):
        return []
    for place, fields in found:
        if not fields:
            raise place.error("has a sample with no choices among multiple-choice items", _HINT)
    return [Row(place, fields) for place, fields in found]


def refuse_unread_quiz(rows: list[Row], samples: list[str], file: Place) -> None:
    """Stop a file that shows it has choices, though they could not be read."""
    labels = [label_in(row.answer()) if row.texts(QUESTIONS) else "" for row in rows]
    if most("A" <= label <= "J" for label in labels) and len(set(labels) - {""}) > 1:
        raise file.error("answers its questions with letters, but no choices were found", _HINT)
    if most((end := _TABLE_LINE.search(line)) and line.count(end[1]) > 2 for line in samples):
        raise file.error("looks like a table of multiple-choice items with no header", _HINT)
    # Outlines and laws have lettered lines too, but no question or answer for each list.
    marks = [mark[1].upper() for line in samples if (mark := _CHOICE_LINE.match(line))]
    asked = sum(line.endswith("?") or bool(_ANSWER.match(line)) for line in samples)
    if 2 * len(marks) >= len(samples) and "B" in marks and 2 * asked >= marks.count("A") > 0:
        raise file.error("holds multiple-choice items that are spread over its lines", _HINT)


def _fields(sample: str) -> dict[str, object]:
    for pattern in _MARKS:
        if not (marks := _last_run(pattern, sample)):
            continue
        question = sample[: marks[0].start()].strip()
        choices = [sample[one.end() : other.start()].strip() for one, other in pairwise(marks)]
        last, *below = _ANSWER.sub(r"\n", sample[marks[-1].end() :]).strip().split("\n")
        below = [line.strip() for line in below if line.strip()]
        # A worked answer ends with its letter, or else begins with it.
        lettered = [line for line in below[-1:] + below[:1] if label_in(line).isalpha()]
        is_asked = "?" in question and all(_CHOICE_LINE.match(m[0].strip() + " ") for m in marks)
        if question and (lettered or (is_asked and pattern is _MARKS[0])):
            answer = next(iter(lettered + below), "")
            return {"question": question, "choices": [*choices, last.strip()], "answer": answer}
    return {}


def _last_run(pattern: re.Pattern[str], sample: str) -> list[re.Match[str]]:
    """Return the last marks that go A, B and so on."""
    runs: list[list[re.Match[str]]] = []
    for mark in pattern.finditer(sample):
        if mark[1] in "Aa":
            runs.append([mark])
        elif runs and ord(mark[1]) == ord(runs[-1][-1][1]) + 1:
            runs[-1].append(mark)
    return next((run for run in reversed(runs) if len(run) > 1), [])
