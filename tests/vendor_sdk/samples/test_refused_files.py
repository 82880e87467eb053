import gzip
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from semiopen.formats.errors import DataError
from semiopen.vendor_sdk.samples import read_samples

NO_HEADER = "is not a header with known column names, and none follows it"
NO_LAYOUT = "match no known layout"
BAD_JSON = "is not valid JSON:"

# (file name, content, line, cause). "private" stands for text that no message may repeat.
CASES = [
    ("a.txt", "", None, "is empty"),
    ("a.txt", "\ufeff \r\n", None, "is empty"),
    ("a.json", "[]", None, "holds no samples"),
    ("a.csv", "text\n", None, "holds no samples"),
    ("a.yaml", "- private\n", None, "is not in a known format"),
    ("a.xlsx", b"PK\x03\x04", None, "is an Excel workbook, Word document or zip archive"),
    ("a.csv", b"PAR1\x15\x04", None, "is a Parquet file"),
    ("a.jsonl", gzip.compress(b"private"), None, "is compressed with gzip"),
    (
        "a.txt",
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        None,
        "is a Git LFS pointer, not the data",
    ),
    ("a.txt", bytes(range(256)), None, "is binary, or text in an unknown encoding"),
    ("a.txt", "private!\n\0", 2, "holds a NUL byte, so the file is binary or damaged"),
    ("a.txt", b"private\n" + "Зимой".encode("cp1251"), 2, "is not valid UTF-8"),
    ("a.txt", "café\n".encode() + "café\n".encode("cp1252"), 2, "is not valid UTF-8"),
    ("a.txt", "a\nprivate".encode("utf-16")[:-1], 2, "is not valid UTF-16-LE"),
    ("a.json", "\n" + "[" * 200_000, 2, "starts a JSON value that is nested too deeply"),
    ("a.json", '[\n"a",\n"private', 3, f"{BAD_JSON} the file ends in the middle of a value"),
    ("a.json", '[\n"a"\n"private"]', 3, f"{BAD_JSON} expecting ',' delimiter"),
    ("a.json", '// private\n["a"]', 1, f"{BAD_JSON} it has a comment"),
    ("a.json", '["private",]', 1, f"{BAD_JSON} a comma comes before a closing bracket"),
    ("a.jsonl", '"a"\n{"text": "private"\n"b"', 2, f"{BAD_JSON} expecting ',' delimiter"),
    (
        "a.jsonl",
        '{"text": "private\n{"text": "b"}',
        1,
        f"{BAD_JSON} a string is left open or holds a raw tab or line break",
    ),
    ("a.jsonl", '"a"\n\n{"text": "private", "Text": "b"}', 3, "has the same key twice (text)"),
    ("a.json", '{"data": ["private"], "data": ["b"]}', None, "has the same key twice (data)"),
    (
        "a.json",
        '{"n": 2,\n"data": [\n{"text": "a"},\n{"prompt": "private", "reply": "b"}]}',
        4,
        f"has a record whose keys (prompt, reply) {NO_LAYOUT}",
    ),
    ("a.json", '{"Is this private?": "private"}', 1, f"has a record whose keys {NO_LAYOUT}"),
    (
        "a.json",
        '{"question": "private", "choices": ["a", "b"]}',
        1,
        f"has a record whose keys (question, choices) {NO_LAYOUT}",
    ),
    (
        "a.json",
        '{"train": ["private"], "test": ["b"]}',
        None,
        "holds more than one list (train, test)",
    ),
    (
        "a.json",
        '{"text": "private", "data": [{"text": "b"}]}',
        None,
        "could be one record or a list of records (data)",
    ),
    (
        "a.json",
        '{"prompt": ["private", "b"], "completion": ["c", "d"]}',
        1,
        "has a record whose prompt field is not text",
    ),
    ("a.json", "[1, 2]", 1, "has a record that is not a string, an object or a list of messages"),
    (
        "a.jsonl",
        '{"messages": [{"role": "user", "body": "private"}]}',
        1,
        "has a message with no content among its keys (role, body)",
    ),
    (
        "a.jsonl",
        '{"messages": [{"content": "private", "value": "b"}]}',
        1,
        "has a message with more than one content (content, value)",
    ),
    (
        "a.jsonl",
        '{"messages": [{"content": {"body": "private"}}]}',
        1,
        "has a message whose content is not text",
    ),
    (
        "a.jsonl",
        '{"instruction": "a", "instances": ["private"]}',
        1,
        "has an instance that is not an object",
    ),
    (
        "a.csv",
        "text,prompt,completion\nprivate,x,y\n",
        2,
        "has a record that fits competing layouts, (prompt, completion) and (text)",
    ),
    (
        "a.csv",
        "messages\n[{'content': 'private'}]\n",
        2,
        "has a record whose messages field is not a JSON list",
    ),
    ("a.csv", "Title\nText,text\nprivate,b\n", 2, "has the same column twice (text)"),
    ("a.csv", "\nprivate,b\nc,d\n", 2, NO_HEADER),
    ("a.csv", "private,b\ntext,d\ne,f\n", 1, NO_HEADER),
    (
        "a.csv",
        'id,text\n1,"a\nb"\n2,private, too\n',
        4,
        "has 3 cells where the header on line 1 has 2",
    ),
    ("a.csv", "id,text\n1,a\nprivate\n", 3, "has 1 cell where the header on line 1 has 2"),
    ("a.csv", 'id,text\n1,a\n2,"private\n3,b\n', 3, "has a quoted cell that is never closed"),
    ("a.csv", 'id,text\n1,"private" b\n', 2, "has a cell with text after its closing quote"),
]


def refusal(path):
    with pytest.raises(DataError) as caught:
        read_samples([path])
    assert caught.value.hint.endswith(".")
    return caught.value


@pytest.mark.parametrize(("name", "content", "line", "cause"), CASES, ids=[c[3] for c in CASES])
def test_a_refusal_names_file_line_and_cause_but_no_text(tmp_path, name, content, line, cause):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    error = refusal(path)
    assert error.message == (f"Line {line} of {path} {cause}." if line else f"{path} {cause}.")
    assert "private" not in error.hint


def test_a_missing_file_is_refused(tmp_path):
    assert refusal(tmp_path / "a.txt").message == f"{tmp_path}/a.txt does not exist."


def test_a_folder_is_refused(tmp_path):
    assert refusal(tmp_path).message == f"{tmp_path} is a folder."


def test_a_line_break_in_a_file_name_is_escaped(tmp_path):
    assert refusal(tmp_path / "a\nb").message == f"'{tmp_path}/a\\nb' does not exist."


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    path = tmp_path / "a.txt"
    path.touch()
    os.truncate(path, 64 * 2**20 + 1)
    assert refusal(path).message == f"{path} is larger than the limit of 64 MiB."


def test_one_path_is_not_mistaken_for_a_list_of_letters():
    with pytest.raises(TypeError, match="a list of paths"):
        read_samples("a.txt")


FRAGMENTS = [*'{}[]:,;"\t\n 1', '"text"', '"messages"', "text", "sep=", "null", "prompt,completion"]


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from(["json", "csv", "txt"]))
def test_any_file_gives_samples_or_a_one_line_refusal(fragments, suffix):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"a.{suffix}")
        path.write_text("".join(fragments))
        try:
            lines = [sample.split("\n")[0] for sample in read_samples([path])]
        except DataError as error:
            lines = [str(error)]
    assert lines
    assert all(line.strip() and "\n" not in line for line in lines)
