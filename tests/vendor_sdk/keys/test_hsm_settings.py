"""What names an HSM, and what may not. None of this needs a token."""

import importlib.util
import json

import pytest

from semiopen import KeyStore, KeyStoreError
from semiopen.vendor_sdk.keys.hsm.uri import KeyUri
from semiopen.vendor_sdk.keys.records import Catalog, HsmRecord, StoreContents


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pkcs11:", KeyUri({}, None, None)),
        (
            "pkcs11:model=SoftHSM%20v2;serial=2f;token=caf%C3%A9;"
            "id=%69%95%3e;object=a%3Bb;type=private",
            KeyUri(
                {"model": "SoftHSM v2", "serial": "2f", "token": "café"}, "a;b", b"\x69\x95\x3e"
            ),
        ),
        (
            " PKCS11:token=My Token;object=k?module-path=/a+b/m.so&pin-source=file:/etc/pin\n",
            KeyUri({"token": "My Token"}, "k", None, "/a+b/m.so", "/etc/pin"),
        ),
        ("pkcs11:id=%00;pin-source=file:///a%20b", KeyUri({}, None, b"\0", None, "/a b")),
        ("pkcs11:?pin-source=/run/pin", KeyUri({}, None, None, None, "/run/pin")),
    ],
)
def test_uris_as_other_tools_write_them(text, expected):
    assert KeyUri.parse(text) == expected
    stored = HsmRecord(uri=str(expected)).uri
    assert KeyUri.parse(stored) == KeyUri(expected.token, expected.label, expected.id)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("pkcs11:token=a?pin-value=31337", "holds a pin-value"),
        ("pkcs11:token=a;PIN-VALUE=31337", "holds a pin-value"),
        ("pkcs11:token=a;pin=31337", "does not know"),
        ("pkcs11:token=a;31337", "does not know"),
        ("pkcs11:?pin-source=|/bin/31337", "no file on this machine"),
        ("pkcs11:?pin-source=file://31337/pin", "no file on this machine"),
        ("pkcs11:?module-name=31337", "module-path is needed"),
        ("pkcs11:?module-path=/m.so;pin-source=31337", "needs &"),
        ("pkcs11:token=a;token=31337", "repeats token"),
        ("pkcs11:token=%ff", "not UTF-8"),
        ("pkcs11:?module-path=/m%00.so", "control character"),
        ("pkcs11:type=cert", "no key pair"),
        ("/usr/lib/31337.so", "does not begin"),
        pytest.param("pkcs11:object=" + "a" * 3000, "is over", id="long"),
    ],
)
def test_a_bad_uri_is_refused_and_never_repeated(text, reason):
    with pytest.raises(KeyStoreError, match=reason) as held:
        KeyStore().create(hsm=text)
    assert "31337" not in f"{held.value.message} {held.value.hint}"
    assert KeyStore().catalog().roots == {}


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(KeyStoreError, match="needs python-pkcs11"):
        KeyStore().create(hsm="pkcs11:")


@pytest.mark.filterwarnings("ignore:Root .* is in an HSM")
@pytest.mark.parametrize(
    ("ending", "reason"),
    [("?module-path=/m.so", "is malformed"), (";module-path=%2Fm.so", "No PKCS #11 module is set")],
)
def test_a_backup_cannot_choose_the_module(tmp_path, ending, reason):
    other = KeyStore(tmp_path / "other")
    root, _ = other.create()
    ours = other._keyring.read().with_root_in_hsm(root, "pkcs11:")
    record = HsmRecord.model_construct(uri="pkcs11:object=root" + ending)
    forged = ours.model_copy(
        update={"catalog": ours.catalog.model_copy(update={"hsm_roots": {root: record}})}
    )
    fields = forged.model_dump(mode="json")
    unlocked = {"secrets": fields.pop("secrets"), "checksum": forged.checksum}
    backup = {"format": "semiopen.backup", "format_version": 2, **fields, "unlocked": unlocked}
    (tmp_path / "backup").write_text(json.dumps(backup))
    with pytest.raises(KeyStoreError, match=reason):  # noqa: PT012
        KeyStore().restore(tmp_path / "backup")
        KeyStore().rotate()


def test_an_import_can_neither_make_a_builder_nor_take_its_key(tmp_path):
    root, _ = KeyStore().create()
    builder = KeyStore()._keyring
    whole, broker = builder.read(), KeyStore(tmp_path / "broker")._keyring
    broker.merge(StoreContents(catalog=Catalog(roots=whole.catalog.roots)))
    for keyring in (builder, broker):
        for sent in (
            StoreContents(catalog=Catalog(hsm_roots={root: HsmRecord(uri="pkcs11:")})),
            StoreContents(secrets={root: whole.secrets[root]}),
        ):
            with pytest.raises(KeyStoreError, match="only a backup may bring"):
                keyring.merge(sent)
    assert (builder.read(), broker.roles()) == (whole, {root: "broker"})
