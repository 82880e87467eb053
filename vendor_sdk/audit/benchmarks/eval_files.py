"""Sorts the files of `--eval` into held-out text and benchmarks."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from semiopen.formats.files import StrPath
from semiopen.vendor_sdk.audit.benchmarks.answers import choice_items
from semiopen.vendor_sdk.audit.benchmarks.benchmark import Benchmark, subset, unused_name
from semiopen.vendor_sdk.audit.benchmarks.file_benchmark import FileBenchmark, Item
from semiopen.vendor_sdk.audit.benchmarks.paper import paper_group
from semiopen.vendor_sdk.audit.benchmarks.questions import is_item, last_word_items, questions
from semiopen.vendor_sdk.audit.benchmarks.rows import Row
from semiopen.vendor_sdk.audit.benchmarks.written_out import refuse_unread_quiz, written_rows
from semiopen.vendor_sdk.samples.decoding import read_text
from semiopen.vendor_sdk.samples.layouts import record_samples, samples_of
from semiopen.vendor_sdk.samples.place import Place
from semiopen.vendor_sdk.samples.reader import records
from semiopen.vendor_sdk.samples.values import Fields, FileRecord

_SPLIT = re.compile(r"(train|dev|val|valid|validation|tests?|data)([\W_\d]|of)*", re.IGNORECASE)


def read_eval(paths: Sequence[StrPath], max_items: int | None) -> tuple[list[str], list[Benchmark]]:
    """Return all the samples of the text files, and a benchmark for each other file.

    A benchmark keeps a fixed subset of `max_items` items, but every item is checked.
    """
    if isinstance(paths, str | os.PathLike):
        raise TypeError("read_eval takes a list of paths, not one path.")
    samples: list[str] = []
    benchmarks: dict[str, Benchmark] = {}
    for path in {os.path.abspath(path): Path(path) for path in paths}.values():
        file = Place(path)
        found = list(records(path, is_item))
        name = unused_name(_name(path), benchmarks)
        rows = [row for record in found if (row := _row(record))]
        kind: Literal["choice", "last-word"] = "choice"
        if not (items := _choice_items(rows, file)) and (items := last_word_items(rows, name)):
            kind = "last-word"
        if items := items or _choice_items(_written_rows(found), file):
            benchmarks[name] = FileBenchmark(name, kind, _group(path), subset(items, max_items))
        else:
            texts = samples_of(found, file)
            refuse_unread_quiz(rows, texts, file)
            samples += texts
    return samples, list(benchmarks.values())


def _name(path: Path) -> str:
    """A file that is named after its split alone, such as valid.jsonl, gets its folder's name."""
    return f"{_folder(path)}/{path.name}" if _SPLIT.fullmatch(path.stem) else path.name


def _folder(path: Path) -> str:
    folders = reversed(Path(os.path.abspath(path)).parent.parts)
    return next(name for name in folders if not _SPLIT.fullmatch(name))


def _group(path: Path) -> str | None:
    return paper_group(_name(path)) or paper_group(_folder(path))


def _row(record: FileRecord) -> Row | None:
    value, place = record.value, record.place
    fields = value.by_name(place) if isinstance(value, Fields) else {"text": value}
    if isinstance(nested := fields.get("question"), Fields) and "stem" in nested.names():
        # ARC and OpenBookQA as AI2 published them.
        inner = nested.by_name(place)
        fields |= {"question": inner["stem"], "choices": inner.get("choices")}
    is_blank = not any(v.strip() if isinstance(v, str) else v for v in fields.values())
    return None if is_blank else Row(place, fields)


def _written_rows(found: list[FileRecord]) -> list[Row]:
    return written_rows(
        [(record.place, text) for record in found for text in record_samples(record) if text]
    )


def _choice_items(rows: list[Row], file: Place) -> list[Item]:
    if not (asked := questions(rows)):
        return []
    is_labelled_apart = "sol1" in rows[0].fields and not any(row.answer() for row in rows)
    return choice_items(asked, rows, _labels(rows, file) if is_labelled_apart else rows)


def _labels(rows: list[Row], file: Place) -> list[Row]:
    labels = Place(file.path.with_name(f"{file.path.stem}-labels.lst"))
    if not labels.path.exists():
        raise rows[0].place.error(
            "has a multiple-choice item with no answer",
            f"Add a label field, or put the answers in {labels}, one on each line.",
        )
    lines = enumerate(read_text(labels).split("\n"), 1)
    answers = [Row(labels.at(number), {"label": line}) for number, line in lines if line.strip()]
    if len(answers) != len(rows):
        raise labels.error(
            f"has {len(answers)} answers for the {len(rows)} items of {file}",
            "Give one answer for each item, in the same order.",
        )
    return answers
