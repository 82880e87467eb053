"""A file appears whole or not at all, with or without nameless files and hard links."""

import errno
import itertools
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from semiopen.formats.files import write_private
from support.killing import contents, killed_at


@pytest.fixture(params=["local disk", "NFS", "FAT"])
def medium(request, monkeypatch):
    def no_link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param != "local disk":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # As a kernel without it reads it.
    if request.param == "FAT":
        monkeypatch.setattr(os, "link", no_link)
    return request.param


@pytest.mark.parametrize("replace", [False, True])
def test_a_kill_leaves_no_part_and_the_next_write_no_copy(medium, replace, tmp_path):
    path, left = tmp_path / "file", []
    for step in itertools.count():
        path.write_bytes(b"old") if replace else path.unlink(missing_ok=True)
        was_killed = killed_at(step, lambda: write_private(path, b"secret", replace=replace))
        found = contents(tmp_path)
        assert found.pop("file", None) in (b"secret", b"old" if replace else None)
        left += found.values()
        write_private(tmp_path / "another", b"")
        (tmp_path / "another").unlink()
        assert contents(tmp_path).keys() <= {"file"}
        if not was_killed:
            break
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"secret", 0o600)
    assert (b"secret" in left) == (replace or medium != "local disk")


def test_a_taken_name_is_left_alone(medium, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    (tmp_path / "link").symlink_to("nowhere")
    for name in ("file", "link"):
        with pytest.raises(FileExistsError) as held:
            write_private(tmp_path / name, b"new", replace=False)
        assert held.value.filename == str(tmp_path / name)
    assert contents(tmp_path) == {"file": b"old"}


def test_writers_do_not_clear_away_each_others_files(medium, tmp_path):
    expected = {f"{number}".ljust(255, "x"): b"%d" % number for number in range(200)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_private(tmp_path / name, expected[name]), expected))
    assert contents(tmp_path) == expected
