"""A keyring that stays open, as a broker's does, while others change its file."""

import base64
import json
import os
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from semiopen import KeyStore, KeyStoreError, SemiOpenWarning
from semiopen.formats.licensing.key_release import Answer, Challenge, Check
from semiopen.runtime.enclave.lease.grant_sources import HttpGrantSource
from semiopen.vendor_sdk.keys import store_file, vault
from support.requests import Asker
from support.seals import add_seal

DAY = 86_400


@pytest.fixture
def store(new_home):
    store = KeyStore()
    store.create()
    return store


@pytest.fixture
def derivations(monkeypatch):
    """Counts them, and makes them cheap."""
    real = vault.Scrypt
    cheap = mock.Mock(side_effect=lambda salt, size, n, r, p: real(salt, size, 2, r, p))
    monkeypatch.setattr(vault, "Scrypt", cheap)
    return cheap


@pytest.fixture
def words(tmp_path, derivations, monkeypatch):
    monkeypatch.setattr(vault, "read_secret", never_typed(vault.read_secret))
    for name in ("old", "new", "brokers"):
        (tmp_path / name).write_text("new" if name == "new" else "old")
    return types.SimpleNamespace(**{name: tmp_path / name for name in ("old", "new", "brokers")})


def never_typed(read):
    def checked(file, *given, **options):
        assert file is not None, "the terminal was asked"
        return read(file, *given, **options)

    return checked


def piped(text):
    reader, writer = os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    return f"/dev/fd/{reader}"


def test_an_unchanged_file_is_not_read_again(store, words, monkeypatch):
    seal_id, key = add_seal(store)
    store.protect(words.old)
    running, root = KeyStore(passphrase_file=words.old)._keyring, store.catalog().signer
    first = running.read()
    monkeypatch.setattr(vault, "read_capped", None)
    monkeypatch.setattr(vault.Passphrase, "cipher", None)
    assert running.read() is running.read_unless_retired(seal_id) is first
    assert running.seal(seal_id)[1] == key
    assert running.grant_key_ends() == {root: running.grant_key(root)[1].not_after}
    assert running.roles() == {root: "builder"}


def test_a_change_is_seen_though_inode_size_and_times_are_the_same(store, new_home, monkeypatch):
    one, other = add_seal(store)[0], add_seal(store)[0]
    path, versions = new_home / "keys/keystore.json", {}
    before = path.read_bytes()
    for seal_id in (one, other):
        store._keyring.retire(seal_id)
        versions[seal_id] = path.read_bytes()
        path.write_bytes(before)
    assert len(versions[one]) == len(versions[other])
    path.write_bytes(versions[one])
    facts = path.stat()
    frozen = types.SimpleNamespace(fstat=lambda _: facts, pread=os.pread)
    monkeypatch.setattr(store_file, "os", frozen)
    running = KeyStore()._keyring
    for seal_id in (one, other, one):
        path.write_bytes(versions[seal_id])
        assert [each for each in (one, other) if not running.read_unless_retired(each)] == [seal_id]


def test_a_file_that_is_damaged_opened_up_or_removed_is_not_served_from_memory(store, new_home):
    seal_id, _ = add_seal(store)
    path, running = new_home / "keys/keystore.json", KeyStore()._keyring
    whole = path.read_bytes()
    for harm, reason in (
        (lambda: path.chmod(0o644), "open to other users"),
        (lambda: path.write_bytes(whole.replace(b'"model"', b'"other model"')), "damaged"),
        (path.unlink, "has no key for seal"),
    ):
        path.write_bytes(whole)
        path.chmod(0o600)
        assert running.read_unless_retired(seal_id)
        harm()
        with pytest.raises(KeyStoreError, match=reason):
            running.read_unless_retired(seal_id)


def test_threads_share_one_keyring_and_renew_its_grant_key_once(store, words, monkeypatch):
    store.protect(words.old)
    shared, later = KeyStore(passphrase_file=words.old), time.time() + 300 * DAY
    keyring, root = shared._keyring, store.catalog().signer
    monkeypatch.setattr(time, "time", lambda: later)

    def work(_):
        grant_key = keyring.grant_key(root)[0].public
        seal_id, key = add_seal(shared)
        assert keyring.read_unless_retired(seal_id).secrets[seal_id] == key
        keyring.retire(seal_id)
        assert keyring.read_unless_retired(seal_id) is None
        return grant_key

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(16)))) == 1
    assert (len(store.catalog().retired), len(store.catalog().grant_keys)) == (16, 2)
    assert keyring.grant_key_ends() == {}


@pytest.mark.parametrize("order", ["file first", "store first"])
def test_a_passphrase_file_may_be_updated_before_or_after(store, words, order, derivations):
    first, _ = add_seal(store)
    store.protect(words.old)
    running = KeyStore(passphrase_file=words.brokers)._keyring
    running.read()
    steps = [lambda: words.brokers.write_text("new"), lambda: store.protect(words.new)]
    for step in steps if order == "file first" else reversed(steps):
        step()
        derivations.reset_mock()
        with warnings.catch_warnings(action="ignore"):
            assert all(running.read_unless_retired(first) for _ in range(5))
        assert derivations.call_count <= 1
    second, key = add_seal(store)
    assert running.seal(second)[1] == key
    running.retire(first)
    assert KeyStore(passphrase_file=words.new)._keyring.read_unless_retired(first) is None


@pytest.mark.parametrize("before", ["piped", "none"])
def test_without_the_new_passphrase_it_serves_on_and_fails_closed(store, words, before, tmp_path):
    (kept, key), (retired, _) = add_seal(store), add_seal(store)
    if before == "piped":
        store.protect(words.old)
    broker = KeyStore(passphrase_file=piped("old") if before == "piped" else None)
    running, root = broker._keyring, store.catalog().signer
    running.read()
    store.protect(words.new)
    with pytest.warns(SemiOpenWarning, match="has changed since") as said:
        assert [running.seal(kept)[1] for _ in range(3)] == [key] * 3
    assert len(said) == 1
    running.grant_key(root)

    store._keyring.retire(retired)
    assert running.read_unless_retired(retired) is None
    added, _ = add_seal(store)
    store.rotate()
    stored = (store.home / "keys/keystore.json").read_bytes()
    for work in (
        lambda: running.seal(added),
        lambda: running.grant_key(root),
        lambda: running.retire(kept),
        lambda: broker.backup(tmp_path / "backup"),
    ):
        with pytest.raises(KeyStoreError, match="has changed since"):
            work()
    assert (store.home / "keys/keystore.json").read_bytes() == stored
    store.unprotect()
    assert running.read_unless_retired(added)


def test_damage_or_another_store_is_not_taken_for_a_new_passphrase(store, words, tmp_path):
    add_seal(store)
    store.protect(words.old)
    running, path = KeyStore(passphrase_file=words.old)._keyring, store.home / "keys/keystore.json"
    running.read()
    fields = json.loads(path.read_text())
    fields["locked"]["ciphertext"] = base64.b64encode(bytes(99)).decode()
    path.write_text(json.dumps(fields))
    with pytest.raises(KeyStoreError, match="or the file is damaged"):
        running.read()
    KeyStore(tmp_path / "other", passphrase_file=words.new).create()
    (tmp_path / "other/keys/keystore.json").replace(path)
    with pytest.raises(KeyStoreError, match="has changed since"):
        running.read()


def test_a_valid_grant_key_outlasts_a_failure_to_renew_it(store, monkeypatch):
    root, later = store.catalog().signer, time.time() + 300 * DAY
    first = store._keyring.grant_key(root)[1]
    monkeypatch.setattr(time, "time", lambda: later)
    full_disk = mock.Mock(side_effect=OSError(28, "No space left on device"))
    monkeypatch.setattr(vault, "write_private", full_disk)
    with pytest.warns(SemiOpenWarning, match="cannot be renewed.*No space"):
        assert [store._keyring.grant_key(root)[1] for _ in range(3)] == [first] * 3
    assert full_disk.call_count == 1


@pytest.mark.slow
def test_a_backup_derives_one_key_before_it_parses_the_store(store, words, derivations, tmp_path):
    store.protect(words.old)
    derivations.reset_mock()
    derivations.attach_mock(mock.Mock(wraps=vault.read_capped), "parse")
    with mock.patch.object(vault, "read_capped", derivations.parse):
        KeyStore(passphrase_file=piped("old")).backup(tmp_path / "backup")
    assert [name for name, *_ in derivations.mock_calls] == ["", "parse"]
    assert KeyStore(tmp_path / "clean", passphrase_file=words.old).restore(tmp_path / "backup") == 2


@pytest.mark.slow
def test_a_real_broker_grants_on_through_a_new_passphrase(site, tmp_path):
    asker = Asker(site, site.issue()[1])
    source = HttpGrantSource(asker.license.terms.broker)

    def failed_checks():
        nonce = Challenge.parse(source.challenge(), "The challenge").nonce
        answer = source.exchange(asker.request(nonce=nonce).request.to_bytes())
        return [failure.check for failure in Answer.parse(answer, "The answer").failures]

    broker, store = site.start_broker(), KeyStore(site.broker_home)
    assert failed_checks() == []
    (tmp_path / "words").write_text("words")
    store.protect(tmp_path / "words")
    assert failed_checks() == []
    broker.await_log("passphrase .* has changed")
    store._keyring.retire(asker.license.terms.seal_ids[0])
    assert failed_checks() == [Check.RETIREMENT]
