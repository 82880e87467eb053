"""A file of questions with choices is a benchmark or is refused. It is never taken for prose."""

import csv
import io
import json

import pytest

from semiopen.formats.errors import DataError
from semiopen.vendor_sdk.audit.benchmarks.eval_files import read_eval
from semiopen.vendor_sdk.samples import read_samples

CHOICES = ["ice", "fog", "tin", "oak"]
LISTING = "Why?\nA. ice\nB. fog\nC. tin\nD. oak"
LETTERED = (f"{LISTING}\nAnswer:", [" A", " B", " C", " D"])
KEYED = dict(zip("ABCD", CHOICES, strict=True))


def series(pattern, labels="ABCD"):
    return {pattern.format(label): text for label, text in zip(labels, CHOICES, strict=True)}


def asked(fields, name, *answers):
    return [{"question": "Why?", **fields, name: answer} for answer in answers]


def table(records):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


@pytest.fixture(params=["a.jsonl", "a.csv"])
def save(request, tmp_path):
    def save(records):
        path = tmp_path / request.param
        is_table = path.suffix == ".csv"
        path.write_text(table(records) if is_table else "\n".join(map(json.dumps, records)))
        return path

    return save


def items_of(path):
    samples, (benchmark,) = read_eval([path], None)
    assert samples == []
    return [(item.context, item.continuations, item.answer) for item in benchmark.items]


@pytest.mark.parametrize(
    "records",
    [
        asked(series("Option {}"), "Answer", "B", "D"),
        asked(series("option_{}", "abcd"), "Correct Answer", "Option B", "(d)"),
        asked(series("Choice {}", "1234"), "answer", 2, 4),
        asked(series("Choice {}", "1234"), "answer", "B", "D"),
        asked(series("opt{}", "0123"), "label", 1, 3),
        asked(series("({})"), "answer", "B. fog", "D) oak"),
        asked(series("answer_{}", "1234"), "correct", 2, 4),
        asked(series("选项{}"), "answer", "B", "D"),
        asked({"options": CHOICES, "cot_content": "", "answer_index": 1}, "answer", "B", "D"),
        asked({"options": KEYED}, "answer", "fog", "Oak"),
        asked({"options": [f"{k}){text}" for k, text in KEYED.items()]}, "correct", "B", "D"),
        asked({"answers": CHOICES}, "answer", "B", "D"),
        [{"input": "Why?", "options": CHOICES, "output": text} for text in ("fog", "oak")],
        [{"prompt": "Why?", **KEYED, "answer": letter} for letter in "BD"],
        [{"question": LISTING, "answer": letter} for letter in "BD"],
        [{"instruction": LISTING, "output": f"Think.\nThe answer is {x}."} for x in "BD"],
        [{"prompt": f"{LISTING}\nAnswer:", "completion": letter} for letter in "BD"],
        [{"text": f"Why? (a) ice (b) fog (c) tin (d) oak Answer: {x}"} for x in "bd"],
    ],
)
def test_choices_are_found_however_they_are_named(save, records):
    assert items_of(save(records)) == [(*LETTERED, 1), (*LETTERED, 3)]


@pytest.mark.parametrize(
    "answers", [("yes", "no"), (1, 0), ("Yes.", "NO"), (True, False), (1.0, 0.0)]
)
@pytest.mark.parametrize("passage", ["passage", "context"])
def test_yes_or_no_is_a_choice(save, passage, answers):
    item = ("It is.\nQuestion: Why?\nAnswer:", [" no", " yes"])
    path = save(asked({passage: "It is."}, "answer", *answers))
    assert items_of(path) == [(*item, 1), (*item, 0)]


def test_a_passage_is_part_of_the_prompt(save):
    path = save(asked({"article": "It is.", "options": CHOICES}, "answer", "B"))
    assert items_of(path) == [(f"It is.\n{LETTERED[0]}", LETTERED[1], 1)]


def test_the_right_answer_is_sorted_in_among_the_wrong_ones(save):
    path = save(asked({"distractor1": "7", "distractor2": "0"}, "answer", "2", "1"))
    assert [(choices, answer) for _, choices, answer in items_of(path)] == [
        ([" 0", " 2", " 7"], 1),
        ([" 0", " 1", " 7"], 1),
    ]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (asked({"options": "ice | fog"}, "answer", "ice"), "options field is not a list"),
        (asked(series("Option {}"), "answer", "B", "E"), "none of the item's 4 choices"),
        (asked({"options": CHOICES}, "answer", ["A", "B"]), "no answer|none of the item's"),
        (asked({"one": "ice", "two": "fog"}, "answer", "A", "B"), "no choices were found"),
        (asked({"passage": "It is."}, "answer", "yes", "no", "no", "ys"), "none of the item's 2"),
        ([{"text": "Why?", "options": CHOICES}], "no answer"),
        ([{"text": LISTING}], "no answer"),
        ([{"text": f"{LISTING}\nB"}] * 3 + [{"text": "Prose."}], "a sample with no choices"),
    ],
)
def test_a_quiz_that_cannot_be_read_is_refused(save, records, cause):
    with pytest.raises(DataError, match=cause):
        read_eval([save(records)], None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{LISTING}\nANSWER: B\n\n" * 2, "spread over its lines"),
        ("Why?\tice\tfog\ttin\toak\tash\tE\n", "no header"),
    ],
)
def test_a_quiz_in_a_text_file_is_refused(tmp_path, content, cause):
    (path := tmp_path / "a.txt").write_text(content)
    with pytest.raises(DataError, match=cause):
        read_eval([path], None)


@pytest.mark.parametrize(
    "records",
    [
        asked({}, "answer", "1", "0"),
        asked({}, "answer", "yes", "no", "Because."),
        asked({"passage": "It is."}, "answer", "true", "1", "ice", "fog"),
        asked({"answers": ["fog", "mist"], "tags": ["x", "y"]}, "answer", "fog", "mist"),
        asked({"hint1": "Wet.", "hint2": "Grey."}, "answer", "1", "2"),
        asked({"options": None}, "answer", "fog"),
        [{"text": "Prose.", "a": 1, "b": 2, "label": 1}],
        [{"prompt": "Why?", "completion": "So.", "options": {"temperature": 1}}],
        [{"text": "Ready?\nA: Yes.\nB: So am I."}],
        [{"text": "The tenant shall:\n(a) pay;\n(b) leave."}],
        [{"text": f"{LISTING}\nB"}, {"text": "Prose."}],
    ],
)
def test_other_records_stay_text(save, records):
    path = save(records)
    assert read_eval([path], None) == (read_samples([path]), [])


def test_public_text_stays_text(shared):
    names = ["general-1500.jsonl", "gsm8k/test.jsonl", "wikitext-2/valid.txt"]
    paths = [shared / "data" / name for name in (*names, "self-instruct/seed_tasks.jsonl")]
    assert read_eval(paths, None) == (read_samples(paths), [])


@pytest.mark.parametrize("fields", [KEYED, series("Option {}"), {"options": CHOICES}])
def test_a_sample_keeps_the_choices_that_a_benchmark_has(save, fields):
    assert read_samples([save(asked(fields, "answer", "B"))]) == ["Why?\nice\nfog\ntin\noak\nB"]
