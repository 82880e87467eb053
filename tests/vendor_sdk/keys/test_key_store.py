import base64
import json
import os
import pty
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import semiopen
from semiopen import KeyStore
from support.processes import SEMIOPEN, cli
from support.seals import add_seal
from support.tiny import generated, prompts

pytestmark = pytest.mark.slow


@pytest.fixture
def store(new_home):
    store = KeyStore()
    store.create()
    return store


@pytest.fixture
def passphrase(tmp_path):
    path = tmp_path / "passphrase"
    path.write_text("correct hörse\n", "utf-8")
    return path


def test_everything_is_owner_only_whatever_the_umask(new_home, tmp_path):
    previous = os.umask(0)
    try:
        KeyStore().create()
        KeyStore().backup(tmp_path / "backup")
    finally:
        os.umask(previous)
    for path in (new_home, *new_home.rglob("*"), tmp_path / "backup"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_a_store_that_others_can_read_is_refused(store, new_home):
    (new_home / "keys/keystore.json").chmod(0o644)
    with pytest.raises(semiopen.KeyStoreError, match="open to other users"):
        store.create()


def test_a_content_key_is_never_overwritten(store):
    seal_id, key = add_seal(store)
    with pytest.raises(semiopen.KeyStoreError, match="never overwrites"):
        add_seal(store, seal_id)
    assert store._keyring.seal(seal_id)[1] == key


def test_concurrent_writers_lose_no_key_and_make_one_root(new_home):
    def write(_):
        return KeyStore().create()[0], add_seal(KeyStore())

    with ThreadPoolExecutor(8) as pool:
        roots, seals = zip(*pool.map(write, range(24)), strict=True)
    assert len(set(roots)) == 1
    assert [KeyStore()._keyring.seal(seal_id)[1] for seal_id, _ in seals] == [
        key for _, key in seals
    ]


def test_a_passphrase_hides_every_secret_but_not_the_listing(store, new_home, passphrase, tmp_path):
    seal_id, key = add_seal(store)
    held = store._keyring.read().secrets.values()
    store.protect(passphrase)
    on_disk = b"".join(path.read_bytes() for path in new_home.rglob("*") if path.is_file())
    assert not any(base64.b64encode(secret) in on_disk for secret in held)
    assert KeyStore().is_protected()
    assert list(KeyStore().catalog().seals) == [seal_id]

    # As Notepad saves it, and with the umlaut decomposed as macOS may.
    passphrase.write_bytes("correct ho\u0308rse\r\n".encode("utf-8-sig"))
    assert KeyStore(passphrase_file=passphrase)._keyring.seal(seal_id)[1] == key
    (tmp_path / "wrong").write_text("wrong")
    with pytest.raises(semiopen.KeyStoreError, match="passphrase is wrong"):
        KeyStore(passphrase_file=tmp_path / "wrong").create()
    assert "needs a passphrase" in cli("keys", "create", check=False).stderr

    KeyStore(passphrase_file=passphrase).unprotect()
    assert KeyStore()._keyring.seal(seal_id)[1] == key


def test_a_passphrase_can_be_typed_and_is_not_echoed(store, passphrase):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(SEMIOPEN[0], [*SEMIOPEN, "keys", "protect"])
    shown = b""
    for prompt in (b"New passphrase for the keys: ", b"Once more: ", b"under the new passphrase"):
        while prompt not in shown:
            shown += os.read(terminal, 1024)
        if prompt.endswith(b": "):
            os.write(terminal, b"typed words\n")
    assert os.waitpid(pid, 0)[1] == 0
    os.close(terminal)
    assert b"typed words" not in shown
    passphrase.write_text("typed words")
    assert KeyStore().is_protected()
    assert KeyStore(passphrase_file=passphrase).create()[1] is False


def test_a_protected_backup_runs_its_package_from_a_clean_home(
    source, stock, new_home, passphrase, tmp_path, monkeypatch
):
    result = semiopen.pack(source, tmp_path / "out", layers=1, passphrase_file=passphrase)
    KeyStore(passphrase_file=passphrase).backup(tmp_path / "backup")
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "clean"))
    monkeypatch.setenv("SEMIOPEN_PASSPHRASE_FILE", str(passphrase))
    assert KeyStore().restore(tmp_path / "backup") == 3
    assert KeyStore().is_protected()
    assert semiopen.verify(result.output).ok

    monkeypatch.setenv("SEMIOPEN_PASSPHRASE_FILE", "/dev/stdin")
    with pytest.raises(semiopen.KeyStoreError) as held:
        semiopen.SemiOpenModel.from_pretrained(result.output)
    assert "cannot be standard input" in held.value.message
    monkeypatch.setenv("SEMIOPEN_PASSPHRASE_FILE", str(passphrase))
    model = semiopen.SemiOpenModel.from_pretrained(result.output)
    assert generated(model, prompts()) == generated(stock, prompts())


def test_restoring_merges_and_keeps_the_signer(store, tmp_path):
    other = KeyStore(tmp_path / "other")
    other_root, _ = other.create()
    keys = dict([add_seal(store), add_seal(other)])
    signer = store.catalog().signer
    other.backup(tmp_path / "backup")
    for added in (3, 0):
        with pytest.warns(semiopen.SemiOpenWarning, match="still signs with"):
            assert store.restore(tmp_path / "backup") == added
    assert {seal_id: store._keyring.seal(seal_id)[1] for seal_id in keys} == keys
    assert store.create() == (signer, False)
    store.use(other_root)
    assert store.public_key() == other.public_key()


def test_a_conflicting_or_damaged_backup_changes_nothing(store, new_home, tmp_path):
    other = KeyStore(tmp_path / "other")
    seal_id, _ = add_seal(other, add_seal(store)[0])
    backup = tmp_path / "backup"
    other.backup(backup)
    before = (new_home / "keys/keystore.json").read_bytes()
    with pytest.raises(semiopen.KeyStoreError, match="never overwrites"):
        store.restore(backup)
    bad_key, bad_record = (json.loads(backup.read_text()) for _ in range(2))
    bad_key["unlocked"]["secrets"][seal_id] = base64.b64encode(bytes(32)).decode()
    bad_record["catalog"]["seals"][seal_id]["manifest_sha256"] = "11" * 32
    for fields in (bad_key, bad_record):
        backup.write_text(json.dumps(fields))
        with pytest.raises(semiopen.KeyStoreError, match="damaged"):
            store.restore(backup)
    assert (new_home / "keys/keystore.json").read_bytes() == before


def test_a_backup_never_replaces_a_file(store, tmp_path):
    (tmp_path / "backup").write_text("older keys")
    with pytest.raises(semiopen.KeyStoreError, match="File exists"):
        store.backup(tmp_path / "backup")
    assert (tmp_path / "backup").read_text() == "older keys"


def test_a_damaged_store_is_never_replaced_by_a_new_one(store, new_home):
    path = new_home / "keys/keystore.json"
    path.write_bytes(b"")
    with pytest.raises(semiopen.KeyStoreError, match="not valid JSON"):
        store.create()
    assert path.read_bytes() == b""


def test_a_grant_key_is_replaced_before_it_expires(store, monkeypatch):
    root = store.catalog().signer
    first = store._keyring.grant_key(root)[0].public
    assert store._keyring.grant_key(root)[0].public == first
    later = time.time() + 300 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert store._keyring.grant_key(root)[0].public != first
    assert len(store.catalog().grant_keys) == 2
    monkeypatch.setattr(time, "time", lambda: later - 299 * 86_400)  # The clock was wrong.
    assert store._keyring.grant_key(root)[0].public == first


def test_a_restore_uses_the_stores_passphrase_and_says_when_there_is_none(
    store, passphrase, tmp_path
):
    (tmp_path / "one-off").write_text("for the courier")
    backup = {"path": tmp_path / "backup", "backup_passphrase_file": tmp_path / "one-off"}
    store.backup(**backup)
    KeyStore(tmp_path / "clean", passphrase_file=passphrase).restore(**backup)
    assert KeyStore(tmp_path / "clean", passphrase_file=passphrase).create() == store.create()
    with pytest.warns(semiopen.SemiOpenWarning, match="the key store has none"):
        store.restore(**backup)
