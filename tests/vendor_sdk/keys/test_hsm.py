"""The root key in SoftHSM, checked with OpenSC's and OpenSSL's tools."""

import base64
import functools
import gzip
import hashlib
import io
import itertools
import json
import os
import pty
import re
import shutil
import signal
import time
import warnings
import zipfile
from contextlib import suppress

import pkcs11
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import load_der_private_key

import semiopen
from semiopen import KeyStore, KeyStoreError, SemiOpenWarning
from semiopen.vendor_sdk.keys.hsm import signer, token
from semiopen.vendor_sdk.marking.marking import mark
from support.deployment import SIMULATED
from support.killing import contents, killed_at
from support.processes import SEMIOPEN, cli, cli_json
from support.requests import Asker
from support.soft_hsm import MODULE, PIN, SoftHsm, run
from support.tiny import generated, prompts

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:Every earlier backup")]
DAY = 86_400


@pytest.fixture
def hsm(new_home, tmp_path_factory, monkeypatch):
    return SoftHsm(tmp_path_factory.mktemp("hsm"), monkeypatch)


@pytest.fixture
def logins(monkeypatch):
    """Every PIN that is sent to a token."""
    sent, log_in = [], token.Token._log_in

    def counted(self, found, pin, writes):
        sent.append(pin)
        return log_in(self, found, pin, writes)

    monkeypatch.setattr(token.Token, "_log_in", counted)
    return sent


def skip_days(monkeypatch, days):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * DAY)


def assert_signed(envelope, public_der, folder):
    payload, kind = base64.b64decode(envelope["payload"]), envelope["payloadType"].encode()
    (folder / "message").write_bytes(
        b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
    )
    (folder / "key").write_bytes(public_der)
    (folder / "sig").write_bytes(base64.b64decode(envelope["signatures"][0]["sig"]))
    key = ("-keyform", "DER", "-verify", folder / "key", "-signature", folder / "sig")
    assert run("openssl", "dgst", "-sha256", *key, folder / "message") == b"Verified OK\n"


@functools.cache
def key_for(salt):
    return hashlib.scrypt(b"words", salt=salt, n=2**17, r=8, p=1, maxmem=1 << 28, dklen=32)


def layers_of(data):
    """These bytes, and all that base64, zip or the tests' passphrase would make of any part."""
    yield data
    for text in re.findall(rb"[A-Za-z0-9+/]{40,}={0,2}", data):
        with suppress(ValueError):
            yield from layers_of(base64.b64decode(text))
    if data.startswith(b"PK\3\4"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        yield from (keys := list(layers_of(archive.read("keys.json"))))
        (found,) = re.findall(rb'"ledger_key": ?"(.+?)"', b"".join(keys))
        key, tag = base64.b64decode(found)[:32], base64.b64decode(found)[32:]
        ledger = AESGCM(key).decrypt(bytes(12), archive.read("ledger") + tag, None)
        yield from layers_of(gzip.decompress(ledger))
    if data.startswith(b'{\n "format"') and (locked := json.loads(data).get("locked")):
        salt, nonce, text = (base64.b64decode(locked[n]) for n in ("salt", "nonce", "ciphertext"))
        yield from layers_of(AESGCM(key_for(salt)).decrypt(nonce, text, b"semiopen.keystore.v1"))


def holders_of(secret, folder):
    forms = (secret, secret.hex().encode())
    return sorted(
        name
        for name, data in contents(folder).items()
        if any(form in layer for layer in layers_of(data) for form in forms)
    )


def scalar_of(store):
    der = store._keyring.read().secrets[store.catalog().signer]
    return load_der_private_key(der, None).private_numbers().private_value.to_bytes(32)


def test_a_key_is_made_in_the_token_once_and_cannot_leave_it(hsm, new_home):
    made = cli_json("keys", "create", "--hsm", hsm.uri)
    fingerprint = hashlib.sha256(hsm.public_key()).hexdigest()
    assert made == {"fingerprint": fingerprint, "hsm": hsm.name, "created": True}
    assert cli_json("keys", "create", "--hsm", hsm.uri) == made | {"created": False}
    (key,) = hsm.private_keys()
    assert re.search(r"Usage: +sign\n", key)
    assert "sensitive, always sensitive, never extractable, local" in key
    assert KeyStore()._keyring.roles() == {fingerprint: "builder"}
    assert holders_of(PIN.encode(), new_home) == []
    assert holders_of(MODULE.encode(), new_home) == ["keys/hsm.json"]
    hsm.unplug()
    assert hsm.name in cli("keys").stdout
    assert KeyStore().create() == (fingerprint, False)
    KeyStore().use(fingerprint)


@pytest.mark.parametrize("way", ["create", "move"])
def test_every_command_that_signs(hsm, way, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if way == "move":
        KeyStore().create()
    cli("keys", way, "--hsm", hsm.uri)
    semiopen.pack(source, "package", layers=1)
    packed = json.loads((tmp_path / "package/model.sig").read_text())
    with (tmp_path / "package/README.md").open("a") as card:
        card.write("More.\n")
    cli("sign", "package")
    cli("rekey", "package", "-o", "rekeyed")
    mark("package", "marked", customer="Acme")
    terms = {"customer": "Acme", "expires": "30d", "tokens": "1M", **SIMULATED}
    semiopen.Licensing().issue("package", "issued.json", **terms)
    cli("license", "renew", "Acme", "--add-tokens", "1M", "-o", "renewed.json")
    grant_key = cli("keys", "rotate").stdout.strip()
    cli("keys", "export", "package", "-o", "export.json")

    def read(name):
        return json.loads((tmp_path / name).read_text())

    envelopes = [
        *(
            each["dsseEnvelope"]
            for each in (
                packed,
                *map(read, ("package/model.sig", "rekeyed/model.sig", "marked/model.sig")),
            )
        ),
        *(read(name)["terms"] for name in ("issued.json", "renewed.json")),
        read("export.json")["accounts"],
        cli_json("keys")["grant_keys"][grant_key]["certificate"],
    ]
    assert len({each["payload"] for each in envelopes}) == 8
    for envelope in envelopes:
        assert_signed(envelope, hsm.public_key(), hsm.folder)


def test_an_export_makes_a_broker_that_knows_of_no_hsm(hsm, site, as_builder):
    root, _ = KeyStore().move(hsm=hsm.uri)
    _, path = site.issue()
    hsm.unplug()
    assert Asker(site, path).lease().number == 1
    assert KeyStore(site.broker_home)._keyring.roles() == {root: "broker"}
    assert [name for name in holders_of(b"pkcs11", site.folder) if "builder" not in name] == []
    hsm.plug_in()
    for way in (
        KeyStore(site.broker_home).create,
        lambda hsm: KeyStore(site.broker_home).move(root, hsm=hsm),
    ):
        with pytest.raises(KeyStoreError, match="broker"), warnings.catch_warnings(action="ignore"):
            way(hsm=hsm.uri)
    KeyStore().backup(site.folder / "backup")
    with pytest.raises(KeyStoreError, match="the backup is of a builder"):
        KeyStore(site.broker_home).restore(site.folder / "backup")


def test_a_sync_signs_in_the_token_and_tells_the_broker_nothing_of_it(hsm, fleet):
    root, _ = KeyStore(fleet.builder_home).move(hsm=hsm.uri)
    broker = fleet.start()
    _, path = fleet.issue(broker)
    assert fleet.join(broker).licenses_sent == 1
    hsm.unplug()
    assert fleet.asker(broker, path).failed_checks() == []
    assert KeyStore(broker.folder)._keyring.roles() == {root: "broker"}
    assert holders_of(b"pkcs11", broker.folder) == []


@pytest.mark.parametrize("is_protected", [False, True])
def test_after_a_move_the_key_is_in_no_file_but_older_backups(hsm, source, tmp_path, is_protected):
    (hsm.folder / "words").write_text("words")
    secret = {"passphrase_file": hsm.folder / "words" if is_protected else None}
    package = semiopen.pack(source, tmp_path / "package", layers=1, **secret).output
    terms = {"customer": "Acme", "expires": "30d", "tokens": "1M", **SIMULATED}
    semiopen.Licensing(**secret).issue(package, tmp_path / "license.json", **terms)
    store = KeyStore(**secret)
    scalar = scalar_of(store)
    store.backup(tmp_path / "older")
    shutil.copy(tmp_path / "home/keys/keystore.json", tmp_path / "home/keys/.keystore.json.killed")
    assert len(holders_of(scalar, tmp_path)) == 3

    with pytest.warns(SemiOpenWarning, match="Every earlier backup"):
        root, was_moved = store.move(hsm=hsm.uri)
    assert (was_moved, store.move(hsm=hsm.uri)) == (True, (root, False))
    (key,) = hsm.private_keys()
    assert re.search(r"Access: +sensitive\n", key)
    with pytest.warns(SemiOpenWarning, match="It was not restored"):
        assert store.restore(tmp_path / "older") == 0
    store.backup(tmp_path / "newer")
    assert holders_of(scalar, tmp_path) == ["older"]


def test_a_backup_alone_drops_no_key(hsm, tmp_path):
    KeyStore().create()
    scalar = scalar_of(KeyStore())
    KeyStore().backup(tmp_path / "older")
    KeyStore().move(hsm=hsm.uri)
    KeyStore().backup(tmp_path / "newer")
    other = KeyStore(tmp_path / "other")
    other.restore(tmp_path / "older")
    with pytest.warns(SemiOpenWarning, match="still holds its private half"):
        other.restore(tmp_path / "newer")
    assert scalar_of(other) == scalar
    assert other.move(hsm=hsm.uri)[1]
    assert holders_of(scalar, tmp_path / "other") == []


def test_a_restored_home_loads_no_module_until_it_is_given_one(hsm, tmp_path, monkeypatch):
    root, _ = KeyStore().create(hsm=hsm.uri)
    KeyStore().backup(tmp_path / "backup")
    assert b"softhsm" not in b"".join(layers_of((tmp_path / "backup").read_bytes()))
    other = KeyStore(tmp_path / "other")
    with pytest.warns(SemiOpenWarning, match="A backup names no module"):
        assert other.restore(tmp_path / "backup") == 2
    with pytest.raises(KeyStoreError, match="No PKCS #11 module is set"):
        other.rotate()
    elsewhere = shutil.copy(MODULE, tmp_path / "module.so")
    with monkeypatch.context() as patch:
        patch.setenv("SEMIOPEN_HSM_MODULE", str(elsewhere))
        patch.setenv("SEMIOPEN_HSM_PIN_FILE", str(hsm.pin_file))
        other.rotate()
        assert other.move(hsm=hsm.name) == (root, False)
    other.rotate()
    elsewhere.unlink()
    with pytest.raises(KeyStoreError, match="no PKCS #11 module at"):
        other.rotate()
    (other.home / "keys/hsm.json").chmod(0o666)
    with pytest.raises(KeyStoreError, match="others can change it"):
        other.rotate()


@pytest.mark.parametrize("way", ["create", "move"])
def test_a_kill_at_any_step_loses_no_key_and_a_repeat_finishes(hsm, way, tmp_path, monkeypatch):
    def attempt(step):
        store, label = KeyStore(tmp_path / str(step)), f"root{step}"
        uri = hsm.name + str(step) + hsm.query
        scalar = store.create() and scalar_of(store) if way == "move" else None

        def work():
            if isinstance(step, str):  # The token's own writes are out of the audit hook's sight.
                act = getattr(token.Session, step)
                setattr(
                    token.Session, step, lambda *a: (act(*a), os.kill(os.getpid(), signal.SIGKILL))
                )
            getattr(store, way)(hsm=uri)

        was_killed = killed_at(step, work)
        if way == "move":
            store.rotate()
        with warnings.catch_warnings(action="ignore"):
            root, _ = getattr(store, way)(hsm=uri)
        assert root == hashlib.sha256(hsm.public_key(label)).hexdigest()
        assert sum(f" {label}\n" in key for key in hsm.private_keys()) == 1
        assert scalar is None or holders_of(scalar, store.home) == []
        assert (store.home / f"roots/{root}.pem").read_text() == store.public_key()
        return was_killed

    assert attempt("take" if way == "move" else "generate")
    assert next(step for step in itertools.count() if not attempt(step)) > 6


def test_a_move_onto_another_key_keeps_the_files_copy(hsm, new_home):
    hsm.tool("--keypairgen", "--key-type", "EC:prime256v1", "--label", "root", "--id", "01")
    KeyStore().create()
    before = contents(new_home)
    with pytest.raises(KeyStoreError, match="is another key than root"):
        KeyStore().move(hsm=hsm.uri)
    with pytest.raises(KeyStoreError, match="already, in its key store"):
        KeyStore().create(hsm=hsm.uri)
    assert contents(new_home) == before


def test_a_new_key_takes_no_name_by_which_another_home_finds_its_own(hsm, tmp_path):
    KeyStore().create(hsm="pkcs11:object=root" + hsm.query)
    with pytest.raises(KeyStoreError, match="Another key in the token"):
        KeyStore(tmp_path / "other").create(hsm="pkcs11:object=root;id=%02" + hsm.query)
    KeyStore().rotate()


@pytest.mark.parametrize("made_with", [(), ("--always-auth",), ("--extractable",)])
def test_a_key_that_another_tool_made_is_adopted(hsm, made_with):
    hsm.tool(
        "--keypairgen", "--key-type", "EC:prime256v1", "--label", "root", "--id", "3bff", *made_with
    )
    with pytest.warns(SemiOpenWarning) as said:
        root, is_new = KeyStore().create(
            hsm="pkcs11:model=SoftHSM%20v2;id=%3B%ff;type=private" + hsm.query
        )
    assert (root, is_new) == (hashlib.sha256(hsm.public_key()).hexdigest(), True)
    assert len(said) == 1 + ("--extractable" in made_with)
    hsm.add_token("a later one")
    KeyStore().rotate()


def test_unfit_keys_and_tokens_are_named(hsm):
    for kind, label in (
        ("rsa:2048", "rsa"),
        ("EC:secp384r1", "p384"),
        *[("EC:prime256v1", "twin")] * 2,
    ):
        hsm.tool("--keypairgen", "--key-type", kind, "--label", label)
    hsm.add_token("another")
    for path, reason in {
        "token=the%20vendor;object=rsa": "not an ECDSA P-256 key",
        "token=the%20vendor;object=p384": "not an ECDSA P-256 key",
        "token=the%20vendor;object=twin": "has 2 private keys",
        "object=root": "matches several tokens",
        "token=absent": "is absent. The module has .*'another'",
    }.items():
        with pytest.raises(KeyStoreError, match=reason):
            KeyStore().create(hsm=f"pkcs11:{path}{hsm.query}")
    assert KeyStore().catalog().roots == {}


def test_a_wrong_pin_or_an_absent_token_stops_work_before_it_starts(hsm, source, tmp_path, logins):
    KeyStore().create(hsm=hsm.uri)
    package = semiopen.pack(source, tmp_path / "package", layers=1).output

    def refused(reason):
        steps = []
        options = {"output": tmp_path / "new", "progress": lambda *step: steps.append(step)}
        for work in (
            lambda: semiopen.pack(source, layers=1, **options),
            lambda: semiopen.rekey(package, **options),
        ):
            with pytest.raises(KeyStoreError, match=reason) as held:
                work()
            assert "mistyped" not in str(held.value)
        assert steps == []

    hsm.pin_file.write_text("mistyped")
    logins.clear()
    refused("The PIN is wrong")
    store = KeyStore()
    for _ in range(3):
        with pytest.raises(KeyStoreError, match="The PIN is wrong"):
            store.rotate()
    assert logins == ["mistyped"] * 3, "once for each of pack, rekey and the store"
    hsm.pin_file.write_bytes(f"{PIN} \r\n".encode("utf-8-sig"))
    store.rotate()
    hsm.unplug()
    refused("is absent")


def test_a_files_pin_never_takes_a_tokens_last_try(hsm, logins, monkeypatch):
    KeyStore().create(hsm=hsm.uri)
    found = type("Found", (), {"label": "t", "flags": pkcs11.TokenFlag.USER_PIN_FINAL_TRY})
    monkeypatch.setattr(token.Token, "_find_token", lambda *_: found)  # SoftHSM never locks.
    logins.clear()
    with pytest.raises(KeyStoreError, match="another could lock it"):
        KeyStore().rotate()
    assert logins == []


def test_a_pack_outlasts_its_session_and_a_token_that_goes_away(hsm, source, tmp_path, monkeypatch):
    KeyStore().create(hsm=hsm.uri)
    pauses = []

    def lose_the_token(*_):
        if not (hsm.folder / "away").exists() and not pauses:
            hsm.unplug()
            hsm.pin_file.unlink()

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 2:
            hsm.plug_in()

    monkeypatch.setattr(signer, "time", type("Clock", (), {"sleep": pause}))
    with pytest.warns(SemiOpenWarning, match="is absent.*Trying again"):
        result = semiopen.pack(source, tmp_path / "package", layers=1, progress=lose_the_token)
    assert pauses == [1, 2]
    assert semiopen.verify(result.output).ok


def test_a_pin_is_typed_once_and_not_echoed(hsm):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(
            SEMIOPEN[0], [*SEMIOPEN, "keys", "create", "--hsm", f"{hsm.name}?module-path={MODULE}"]
        )
    shown = b""
    while b"PIN for HSM token 'the vendor': " not in shown:
        shown += os.read(terminal, 1024)
    os.write(terminal, PIN.encode() + b"\n")
    while b"now in the HSM" not in shown:
        shown += os.read(terminal, 1024)
        assert shown.count(b"PIN for") == 1
    assert os.waitpid(pid, 0)[1] == 0
    os.close(terminal)
    assert PIN.encode() not in shown
    assert "SEMIOPEN_HSM_PIN_FILE" in cli("keys", "rotate", check=False).stderr


def test_loading_needs_no_token_even_when_the_grant_key_is_due(
    hsm, source, stock, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        skip_days(patch, -300)
        KeyStore().create(hsm=hsm.uri)
        package = semiopen.pack(source, tmp_path / "package", layers=1).output
    hsm.unplug()
    model = semiopen.SemiOpenModel.from_pretrained(package)
    assert generated(model, prompts()) == generated(stock, prompts())
    assert len(KeyStore().catalog().grant_keys) == 1
    hsm.plug_in()
    semiopen.Licensing().export_keys(package, tmp_path / "export.json")
    (key,) = json.loads((tmp_path / "export.json").read_text())["keys"]["catalog"][
        "grant_keys"
    ].values()
    assert key["not_after"] > time.time() + 360 * DAY
    assert_signed(key["certificate"], hsm.public_key(), hsm.folder)


def test_only_an_expired_grant_key_sends_a_granter_to_the_token(hsm, logins, monkeypatch):
    root, _ = KeyStore().create(hsm=hsm.uri)
    first = KeyStore()._keyring.grant_key(root)[1]
    logins.clear()
    skip_days(monkeypatch, 350)
    with pytest.warns(SemiOpenWarning, match="expires in 14 days. Run `semiopen keys rotate"):
        assert KeyStore()._keyring.grant_key(root)[1] == first
    assert logins == []
    skip_days(monkeypatch, 20)
    hsm.pin_file.write_text("mistyped")
    for _ in range(3):  # As if a service were started again and again.
        with pytest.raises(semiopen.MissingKeyError, match=r"has expired.*PIN"):
            KeyStore()._keyring.grant_key(root)
    assert logins == ["mistyped"]
    hsm.pin_file.write_text(PIN, "utf-8")
    hsm.private_keys()
    assert KeyStore()._keyring.grant_key(root)[1].not_after > time.time() + 360 * DAY
