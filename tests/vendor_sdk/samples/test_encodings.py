"""Files on which a guess among encodings goes wrong."""

import pytest

from semiopen.formats.errors import DataError, SemiOpenWarning
from semiopen.vendor_sdk.samples import read_samples

MARKED = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
LINES = [
    "½ × ¾ = €5",  # noqa: RUF001
    "“…”",
    "ÀÉÎ",
    "😀👍",
    "$$$ ### !!! ???",
    "x=[1,2];{}",
    '<meta charset="windows-1252"> café',
    "\x1b[31mred\x1b[0m",
    "一",
    "最一般的一天",
    "आज मौसम अच्छा है",
    "วันนี้อากาศดี",
]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "a.txt").write_bytes(data)
        return read_samples([tmp_path / "a.txt"])

    return read


@pytest.mark.parametrize("encoding", [*MARKED, "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", LINES, ids=ascii)
def test_short_or_odd_text_is_read_exactly(read, line, encoding):
    assert read(f"{line}\n{line}\n".encode(encoding)) == [line, line]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_one_word_without_a_line_end_is_read(read, encoding):
    assert read("café".encode(encoding)) == ["café"]


@pytest.mark.parametrize("encoding", MARKED)
def test_surrogates_in_the_bytes_are_mended(read, encoding):
    data = "cut \ud83d, whole \ud83d\ude00".encode(encoding, "surrogatepass")
    assert read(data) == ["cut \ufffd, whole \U0001f600"]


@pytest.mark.parametrize("line", ["é", "ét", "Größe", "½ = €5!", "“…”", "Þú ert það"], ids=ascii)
def test_short_windows_1252_is_not_taken_for_utf16(read, line):
    with pytest.warns(SemiOpenWarning, match="Windows-1252"):
        assert read(line.encode("cp1252")) == [line]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("今天天气很好".encode("gbk"), "Line 1 .* not valid UTF-8"),
        ("今日はいい天気".encode("shift_jis"), "Line 1 .* not valid UTF-8"),
        ("ok\nлёд лёд".encode()[:-1], "Line 2 .* not valid UTF-8"),
        (b"\xef\xbb\xbfok\ncaf\xe9", "Line 2 .* not valid UTF-8"),
        ("\ufffd\nok\n".encode() + "кот".encode()[:-1], "Line 3 .* not valid UTF-8"),
        ("ok\nnot ok".encode("utf-32")[:-1], "Line 2 .* not valid UTF-32"),
        ("ok\nnot\0ok".encode("utf-16"), "Line 2 .* NUL byte"),
        (b"a\0bc and more\n", "Line 1 .* NUL byte"),
        (b"\0stray\n\n", "Line 1 .* NUL byte"),
        ("plain text\n".encode("utf-32-le"), "binary, or text in an unknown encoding"),
        ("cut in two \ud83d".encode("utf-16-le", "surrogatepass"), "unknown encoding"),
    ],
)
def test_damaged_or_foreign_bytes_are_refused_and_not_misread(read, data, cause):
    with pytest.raises(DataError, match=cause):
        read(data)
