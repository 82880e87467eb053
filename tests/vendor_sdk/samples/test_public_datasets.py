import csv
import json

import pytest

from semiopen.vendor_sdk.samples import read_samples


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("general-1500.jsonl", 1500),
        ("gsm8k/test.jsonl", 1319),
        ("self-instruct/seed_tasks.jsonl", 175),
        ("self-instruct/user_oriented_instructions.jsonl", 252),
        ("wikitext-2/valid.txt", 2461),
    ],
)
def test_every_record_becomes_a_sample(shared, name, count):
    assert len(read_samples([shared / "data" / name])) == count


def test_gsm8k_samples_are_the_question_and_then_the_answer(shared):
    path = shared / "data/gsm8k/test.jsonl"
    records = map(json.loads, path.read_bytes().splitlines())
    expected = [f"{record['question'].strip()}\n{record['answer'].strip()}" for record in records]
    assert read_samples([path]) == expected


def test_every_mmlu_row_is_a_sample_though_there_is_no_header(shared):
    paths = list((shared / "data/mmlu/val").glob("*.csv"))
    assert len(paths) == 57
    for path in paths:
        with path.open(encoding="utf-8") as file:
            expected = ["\n".join(map(str.strip, row)) for row in csv.reader(file)]
        assert read_samples([path]) == expected
