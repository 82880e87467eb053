"""A seal is listed just if its package got its name."""

import itertools
import os
import secrets
import shutil
import signal
from pathlib import Path

import pytest

import semiopen
from semiopen import KeyStore
from semiopen.vendor_sdk.packing.publishing import staged_package
from support.killing import killed_at
from support.seals import add_seal


@pytest.fixture
def publish(new_home, tmp_path):
    """Writes a stand-in for a package, whose manifest is just its seal's id and key."""
    KeyStore().create()
    template = KeyStore(tmp_path / "other")
    record = template._keyring.seal(add_seal(template)[0])[0]

    def publish(output):
        seal_id, key = secrets.token_hex(16), secrets.token_bytes(32)
        with staged_package(KeyStore()._keyring, output, overwrite=False) as new:
            (new.folder / "semiopen.json").write_text(f"{seal_id} {key.hex()}")
            new.seal = record.model_copy(update={"seal_id": seal_id}), key

    return publish


def keys_in(folder, pattern="[!.]*"):
    return dict(path.read_text().split() for path in folder.glob(f"{pattern}/semiopen.json"))


def listed():
    keyring = KeyStore()._keyring
    return {seal_id: keyring.seal(seal_id)[1].hex() for seal_id in keyring.catalog().seals}


def kill_at_rename():
    Path.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_after_a_kill_at_any_step_the_list_matches_the_folders(publish, tmp_path):
    for step in itertools.count():
        output = tmp_path / "out" / str(step)
        was_killed = killed_at(step, lambda: publish(output))  # noqa: B023
        assert listed() == keys_in(output.parent)
        publish(output.with_name(f"{step}-again") if output.exists() else output)
        assert listed() == keys_in(output.parent)
        assert not list(output.parent.glob(".*"))
        if not was_killed:
            break
    assert KeyStore().catalog().unfinished, "some kill fell between the key and the name"


def test_a_failure_to_rename_lists_nothing(publish, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path / "out")
    assert (listed(), len(KeyStore().catalog().unfinished)) == ({}, 1)


def test_a_package_that_was_given_up_still_opens_if_it_turns_up(publish, tmp_path):
    assert killed_at(None, lambda: (kill_at_rename(), publish(tmp_path / "out")))
    ((seal_id, key),) = keys_in(tmp_path, ".out*").items()
    publish(tmp_path / "out")
    assert seal_id not in listed()
    assert KeyStore()._keyring.seal(seal_id)[1].hex() == listed()[seal_id] == key


@pytest.mark.slow
def test_a_killed_pack_does_not_block_a_shallower_one(source, tmp_path):
    pack = semiopen.pack
    assert killed_at(None, lambda: (kill_at_rename(), pack(source, tmp_path / "out", layers=2)))
    assert semiopen.list_packages().packages == []
    shutil.rmtree(pack(source, tmp_path / "out", layers=1).output)
    assert [package.layers for package in semiopen.list_packages().packages] == [1]
