"""The fields of multiple-choice and last-word records, and the prompts that they become."""

import re
from collections.abc import Callable, Set
from functools import partial
from string import ascii_uppercase

from semiopen.vendor_sdk.audit.benchmarks.answers import YES_NO, Question, label_in, truth_in
from semiopen.vendor_sdk.audit.benchmarks.file_benchmark import Item
from semiopen.vendor_sdk.audit.benchmarks.rows import (
    ANSWERS,
    PASSAGES,
    PROMPTS,
    QUESTIONS,
    Row,
    most,
)
from semiopen.vendor_sdk.samples.choices import ChoiceFields, choice_fields, plain
from semiopen.vendor_sdk.samples.layouts import Layout, fits

_QUERY_LABEL = re.compile(r"^(?:Question|Passage): *", re.MULTILINE)


def _asked(parts: list[str], choices: list[str], labels: list[str]) -> Question:
    prompt = "\n".join([*parts[:-1], f"Question: {parts[-1]}", "Answer:"])
    return Question(parts, prompt, choices, labels)


def _lettered(parts: list[str], choices: list[str], labels: list[str]) -> Question:
    pairs = list(zip(ascii_uppercase, choices, strict=False))
    own = [
        re.fullmatch(rf"(?:\(?{letter}\)|{letter}\. )\s*(.+)", text, re.S) for letter, text in pairs
    ]
    if all(own):  # The choices come with their letters.
        pairs = [(letter, found[1]) for (letter, _), found in zip(pairs, own, strict=True) if found]
    lines = [f"{letter}. {text}" for letter, text in pairs]
    return Question(parts, "\n".join([*parts, *lines, "Answer:"]), choices, labels, True)


def _parts(row: Row) -> list[str]:
    if asked := row.texts(QUESTIONS)[:1] or row.texts(PROMPTS):
        return [*row.texts(PASSAGES), *asked]
    raise row.place.error(
        "has an item with no question", "Give it as text, in a field named question."
    )


def _query(row: Row) -> Question:
    query = row.text("query")
    is_open = "Question:" in query and "Answer:" not in query.rpartition("Question:")[2]
    parts = [part.strip() for part in _QUERY_LABEL.split(query) if part.strip()]
    return Question(parts, query + "\nAnswer:" * is_open, *row.choices("choices"))


def _piqa(row: Row) -> Question:
    return _asked([row.text("goal")], [row.text("sol1"), row.text("sol2")], [])


def _question(where: ChoiceFields, row: Row) -> Question:
    parts = _parts(row)
    # A series can be longer in one JSON record than in another.
    own = (each for each in choice_fields(tuple(row.fields)) if each.stem == where.stem)
    choices, labels = row.choices(next(own, where))
    if where.lacks_answer:
        return _asked(parts, sorted({*choices, row.answer()}), [])._replace(by_text=True)
    is_arc = "answerkey" in row.fields and "choices" in row.fields
    return (_asked if is_arc else _lettered)(parts, choices, labels)


def _stem(row: Row) -> Question:
    stem = row.text("question_stem")
    return Question([stem], stem, *row.choices("choices"))


def _boolq(row: Row) -> Question:
    *passages, question = parts = _parts(row)
    return _asked([*passages, f"{question.removesuffix('?')}?"], YES_NO, [])._replace(parts=parts)


def _hellaswag(row: Row) -> Question:
    context = prompt = row.text("ctx")
    first, second, activity = (
        row.spelled(row.fields.get(name), name) for name in ("ctx_a", "ctx_b", "activity_label")
    )
    if first:
        prompt = f"{first} {second.capitalize()}"
    if activity:
        prompt = f"{activity}: {prompt}"
    endings, labels = row.choices("endings")
    return Question([context], _untagged(prompt), list(map(_untagged, endings)), labels)


def _untagged(text: str) -> str:
    """Remove WikiHow's markup, such as [header]."""
    return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


# These have prompts of their own.
_CHOICE_LAYOUTS: dict[Layout, Callable[[Row], Question]] = {
    Layout.of("query choices"): _query,
    Layout.of("goal sol1 sol2"): _piqa,
    Layout.of("question_stem choices"): _stem,
    Layout.of("ctx endings"): _hellaswag,
}
_BOOLQ = Layout.of("passage question")
_LAST_WORD = Layout.of("context continuation")


def is_item(names: Set[str]) -> bool:
    """Tell whether a table's header or a JSON object may be that of a benchmark's item."""
    if fits(names, (*_CHOICE_LAYOUTS, _BOOLQ, _LAST_WORD)):
        return True
    has = set(map(plain, names)).intersection
    is_asked = has(QUESTIONS) or (has(PROMPTS) and has(ANSWERS))
    return bool(is_asked and choice_fields(tuple(names)))


def questions(rows: list[Row]) -> list[Question]:
    """Return no questions unless the rows are those of a multiple-choice file."""
    for row in rows:
        for layout, read in _CHOICE_LAYOUTS.items():
            if layout.required <= row.fields.keys():
                return list(map(read, rows))
    tried = []
    for names in dict.fromkeys(tuple(row.fields) for row in rows):
        for where in choice_fields(names):
            if where not in tried and _holds_choices(where, rows):
                return list(map(partial(_question, where), rows))
            tried.append(where)
    return list(map(_boolq, rows)) if _is_yes_or_no(rows) else []


def _holds_choices(where: ChoiceFields, rows: list[Row]) -> bool:
    """The less that the names say, the more the values have to show."""
    is_asked = any(row.texts(QUESTIONS) for row in rows)
    if where.is_certain and is_asked:
        return any(row.fields.get(name) for row in rows for name in where.names)
    counts = [
        sum(map(bool, found.texts)) if (found := where.read(row.fields)) else 0 for row in rows
    ]
    if where.is_certain and not where.is_bare:
        return most(count > 1 for count in counts)
    # Numbers would also fit a class label beside `sentence1` and `sentence2`.
    least = 2 if "ans" in where.stem else 3
    return most(
        count > 1
        and (label := label_in(row.answer()))
        and (
            label in ascii_uppercase[:count]
            or (is_asked and count >= least and label in map(str, range(count + 1)))
        )
        for row, count in zip(rows, counts, strict=True)
    )


def _is_yes_or_no(rows: list[Row]) -> bool:
    if any(_BOOLQ.required | {"label"} <= row.fields.keys() for row in rows):
        return True
    answers = [row.answer() if row.texts(QUESTIONS) else "" for row in rows]
    if not most(truth_in(answer) is not None for answer in answers):
        return False
    # With no passage, 0 and 1 may be the results of sums.
    words = {truth_in(answer) for answer in answers if answer[:1].isalpha()}
    return words >= {0, 1} or any(row.texts(PASSAGES) for row in rows)


def last_word_items(rows: list[Row], name: str) -> list[Item]:
    if any(_LAST_WORD.required <= row.fields.keys() for row in rows):
        return list(map(_continuation_item, rows))
    return list(map(_lambada_item, rows)) if "lambada" in name.casefold() else []


def _continuation_item(row: Row) -> Item:
    context, continuation = row.text("context"), row.text("continuation")
    # Chinese and Japanese put no space between words.
    space = "" if re.match("[\u3000-\u9fff\uff00-\uffef]", context[-1]) else " "
    return Item(context, [space + continuation], 0, [context, context + space + continuation])


def _lambada_item(row: Row) -> Item:
    text = row.text("text")
    context = text.rpartition(" ")[0].rstrip()
    if not context:
        raise row.place.error("has a passage of one word", "Remove it.")
    return Item(context, [text[len(context) :]], 0, [text])
