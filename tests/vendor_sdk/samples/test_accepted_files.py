import csv
import io
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from semiopen.formats.errors import SemiOpenWarning
from semiopen.vendor_sdk.samples import read_samples

ROWS = [
    {"instruction": "Translate, please; now.", "input": "café “noir”", "output": "black coffee"},
    {"instruction": 'Say "hi".', "input": "", "output": "Hi.\nHello."},
]
SAMPLES = ["Translate, please; now.\ncafé “noir”\nblack coffee", 'Say "hi".\nHi.\nHello.']
USER = {"role": "user", "content": "Q"}
ASSISTANT = {"role": "assistant", "content": "A"}


def as_table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def containers(rows):
    return {
        "list.json": json.dumps(rows, indent=2, ensure_ascii=False),
        "wrapped.json": json.dumps({"version": 1, "data": rows}),
        "lines.jsonl": as_lines(rows),
        "lines.json": as_lines(rows),
        "lines.txt": as_lines(rows),
        "list.jsonl": json.dumps(rows),
        "commas.csv": as_table(rows),
        "semicolons.CSV": as_table(rows, ";"),
        "pipes.csv": as_table(rows, "|"),
        "tabs.tsv": as_table(rows, "\t"),
        "tabs.txt": as_table(rows, "\t"),
    }


@pytest.fixture
def read(tmp_path):
    def _read(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_samples([path])

    return _read


@pytest.mark.parametrize("name", containers(ROWS))
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_container_encoding_and_line_ends_change_nothing(read, name, newline, encoding):
    assert read(name, containers(ROWS)[name].replace("\n", newline).encode(encoding)) == SAMPLES


@pytest.mark.parametrize("name", containers(ROWS))
def test_case_order_and_extra_fields_change_nothing(read, name):
    rows = [{"id": 7} | {f"{key.upper()} ": row[key] for key in reversed(row)} for row in ROWS]
    assert read(name, containers(rows)[name]) == SAMPLES


PARTS = st.text("ab é,;|\t\n\"'\\{}[]", max_size=12)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(PARTS.filter(str.strip), PARTS), min_size=1, max_size=4))
def test_any_content_reads_the_same_in_every_container(pairs):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    expected = [f"{prompt.strip()}\n{completion.strip()}".strip() for prompt, completion in pairs]
    with tempfile.TemporaryDirectory() as folder:
        for name, content in containers(rows).items():
            path = Path(folder, name)
            path.write_bytes(content.encode())
            assert read_samples([path]) == expected, name


@pytest.mark.parametrize(
    "record",
    [
        "Q\r\nA",
        {"text": " Q\nA\n"},
        {"instruction": "Q", "output": "A"},
        {"instruction": "Q", "input": None, "output": "A"},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"instruction": "Q", "context": "", "response": "A", "category": "open"},
        {"instruction": "Q", "input": "", "output": "A", "text": "### Task: Q ### Reply: A"},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
        {"input": "Q", "output": "A"},
        {"prompt": "Q", "completion": " A"},
        {"prompt": "Q", "response": "A"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"question": "Q", "answer": "A", "tags": ["x"]},
        {"question": "Q", "response": "A"},
        {"query": "Q", "choices": ["A"], "gold": 0},
        {"text": "", "prompt": "Q", "completion": "A"},
        {"messages": [USER, ASSISTANT]},
        {"messages": [USER, ASSISTANT], "prompt": "Q"},
        {"messages": json.dumps([USER, ASSISTANT])},
        {"system": "Q", "messages": [ASSISTANT]},
        {"messages": [USER, {"role": "assistant", "tool_calls": [{"id": "1"}]}, ASSISTANT]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q"}, {"type": "image"}]},
                ASSISTANT,
            ]
        },
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        [USER, ASSISTANT],
    ],
    ids=json.dumps,
)
def test_every_layout_gives_the_same_string(read, record):
    assert read("one.json", json.dumps(record)) == ["Q\nA"]
    assert read("two.json", json.dumps([record, record])) == ["Q\nA", "Q\nA"]
    assert read("two.jsonl", as_lines([record, record])) == ["Q\nA", "Q\nA"]


@pytest.mark.parametrize(
    ("content", "samples"),
    [
        ('["a", "", null, {}, "b"]', ["a", "b"]),
        ('{"text": ["a", "b"]}', ["a", "b"]),
        ('{"conversations": [{"text": "a"}, {"text": "b"}]}', ["a", "b"]),
        ('{"instruction": "i", "instances": [{"output": "a"}, {"output": "b"}]}', ["i\na", "i\nb"]),
        ('{"question": "q", "answer": 1.50}\n{"question": "q", "answer": 0}', ["q\n1.50", "q\n0"]),
        ('{"question": "q", "answer": false}', ["q\nfalse"]),
        ('{"question": "q", "answer": "B", "choices": ["x", "y"]}', ["q\nx\ny\nB"]),
        ('{"text": "a"}\n\n \n\ufeff{"text": "b"}', ["a", "b"]),
        ('{"text": "cut \\ud83d, whole \\ud83d\\ude00"}', ["cut \ufffd, whole \U0001f600"]),
        ('```json\n["a"]\n```\n', ["a"]),
    ],
)
def test_json_as_people_write_it_is_read(read, content, samples):
    assert read("data.json", content) == samples


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nprompt;completion\nQ;A\n",
        "sep=:\nprompt:completion\nQ:A\n",
        "Training data,\nExported,Monday\n,\nprompt,completion\nQ,A\n",
        "Text,\nprompt,completion\nQ,A\n",
        "\n\nprompt,completion\n\n,\n  \nQ,A\n,\n",
        ",prompt,completion,,\n0,Q,A,,\n",
        'prompt, completion\nQ, "A"',
        "prompt,completion\nQ,A\nprompt,completion\n",
        "```csv\nprompt,completion\nQ,A\n```",
        'My samples\ntext\n"Q\nA"\n',
        as_table([{"messages": json.dumps([USER, ASSISTANT])}]),
    ],
)
def test_what_surrounds_a_table_changes_nothing(read, content):
    assert read("data.csv", content) == ["Q\nA"]


def test_a_single_column_keeps_its_unquoted_delimiters(read):
    assert read("data.csv", 'text\none, two\n"three; four"\n') == ["one, two", "three; four"]


def test_lettered_columns_come_between_question_and_answer(read):
    assert read("data.csv", "question,A,B,C,D,answer\nq,w,x,y,z,C\n") == ["q\nw\nx\ny\nz\nC"]


def test_unquoted_tsv_keeps_its_quotes(read):
    assert read("data.tsv", 'prompt\tcompletion\n"Hi," I said\tok\n') == ['"Hi," I said\nok']


def test_a_long_cell_is_read_and_the_csv_limit_is_left_alone(read):
    limit = csv.field_size_limit()
    assert read("data.csv", f"id,text\n1,{'x' * 1_000_000}\n") == ["x" * 1_000_000]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "first", ["text", "Text, images and sound", "[1] A note", "{braces}", "PAR1 is a receptor"]
)
def test_plain_text_gives_one_sample_for_each_filled_line(read, first):
    assert read("data.txt", f"{first}\n\n \t\n a\u2028b \n") == [first, "a\u2028b"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line", ["Зимой лёд чист", "今天天气很好"])
def test_wide_encodings_are_recognised_in_other_scripts(read, line, encoding):
    assert read("data.txt", f"{line}\n{line}\n".encode(encoding)) == [line, line]


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(SemiOpenWarning, match=r"Line 2 of .*data\.csv .* read as Windows-1252"):
        assert read("data.csv", as_table(ROWS).encode("cp1252")) == SAMPLES


def test_a_pipe_is_read_by_its_content():
    reader, writer = os.pipe()
    os.write(writer, as_lines(ROWS).encode())
    os.close(writer)
    try:
        assert read_samples([f"/dev/fd/{reader}"]) == SAMPLES
    finally:
        os.close(reader)


def test_files_are_read_in_order_and_repeats_are_kept(tmp_path):
    (tmp_path / "a.txt").write_text("x\ny\n")
    (tmp_path / "b.json").write_text('["x"]')
    assert read_samples([tmp_path / "b.json", str(tmp_path / "a.txt")]) == ["x", "x", "y"]


def test_no_files_give_no_samples():
    assert read_samples([]) == []


@pytest.mark.parametrize(
    "first", ['["Hello," she said.]', '["Yes"], he said.', '["Stop", she said.]', '["Open quote']
)
def test_prose_that_opens_like_a_json_list_is_prose(read, first):
    assert read("story.txt", f"{first}\nThe end.\n") == [first, "The end."]


@pytest.mark.parametrize("text", ['["a \\"b\\"", "c"]', '[\n  "a \\"b\\"",\n  "c"\n]\n'])
def test_a_json_list_in_a_text_file_is_still_a_list(read, text):
    assert read("list.txt", text) == ['a "b"', "c"]
