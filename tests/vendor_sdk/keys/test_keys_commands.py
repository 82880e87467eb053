"""`semiopen keys`, as a script would use it."""

import hashlib
import time

import pytest
from cryptography.hazmat.primitives import serialization

import semiopen
from semiopen import KeyStore
from semiopen.vendor_sdk.keys.lookup import seal_in_use, seals_named
from support.processes import cli, cli_json
from support.seals import add_seal


@pytest.mark.slow
def test_every_command_prints_json(new_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = cli_json("keys", "create")
    root = made["fingerprint"]
    assert made == {"fingerprint": root, "hsm": None, "created": True}
    shown = cli_json("keys", "public", root[:6].upper(), "-o", "vendor.pem")
    der = serialization.load_pem_public_key((tmp_path / "vendor.pem").read_bytes()).public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    assert shown["fingerprint"] == hashlib.sha256(der).hexdigest() == root
    assert shown["public_key"] == cli("keys", "public").stdout
    assert cli_json("keys", "use", root[:6]) == {"signer": root}
    rotated = cli_json("keys", "rotate", root[:6])
    assert KeyStore().catalog().grant_keys[rotated["grant_key"]].not_after == rotated["not_after"]
    seal_id, _ = add_seal(KeyStore())
    assert cli_json("keys", "retire", seal_id[:8]) == {"seal_id": seal_id}

    (new_home / "ledger.sqlite3").write_bytes(b"damaged" * 99)
    cli("keys", "backup", "backup", check=False)
    backed_up = cli_json("keys", "backup", "backup", "--keys-only")
    assert backed_up == {"output": "backup", "protected": False, "keys_only": True}
    assert cli_json("keys", "restore", "backup", home=tmp_path / "clean") == {"keys_added": 4}
    (tmp_path / "words").write_text("words")
    assert cli_json("keys", "protect", "--new-passphrase-file", "words") == {"protected": True}
    assert cli_json("keys", "unprotect", "--passphrase-file", "words") == {"protected": False}


def test_a_prefix_names_one_thing_or_nothing():
    store = KeyStore()
    store.create()
    one, _ = add_seal(store, "abcd1" + "0" * 27)
    other, _ = add_seal(store, "abcd2" + "0" * 27)
    keyring = store._keyring
    assert seal_in_use(keyring, " ABCD2 ").seal_id == other
    assert [seal.seal_id for seal in seals_named(keyring, "0000")] == [one, other]
    for typed, reason in {
        "abcd": f"ambiguous: it begins {one} .a seal of model 1., {other}",
        "00": "too short",
        "bcd1": "neither",
    }.items():
        with pytest.raises(semiopen.KeyStoreError, match=reason):
            seal_in_use(keyring, typed)
    with pytest.raises(semiopen.SignerError, match="has no root key ''"):
        store.rotate("")


@pytest.mark.slow
def test_the_list_warns_of_a_needed_grant_key_near_its_end(new_home, monkeypatch):
    with monkeypatch.context() as patch:
        earlier = time.time() - 344.5 * 86_400
        patch.setattr(time, "time", lambda: earlier)
        root, _ = KeyStore().create()
    assert KeyStore().notices() == []
    add_seal(KeyStore())
    (notice,) = cli_json("keys", "list")["notices"]
    assert f"{root} expires in 20 days" in notice
    assert cli("keys").stderr == f"Warning: {notice}\n"
    KeyStore().rotate()
    assert KeyStore().notices() == []
