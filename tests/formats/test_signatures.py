import base64
import json
import os

import pytest
from model_signing import verifying

import semiopen
from semiopen.formats.licensing.key_release import Challenge, GrantKeyCertificate
from semiopen.formats.package.signature import sign_files, signed_digests
from semiopen.formats.signing import Envelope, PublicKey, SigningKey
from semiopen.formats.vendor_key import read_public_key


def test_model_signing_verifies_a_package_and_notices_a_change(package_copy, tmp_path):
    key = tmp_path / "vendor.pem"
    key.write_text(semiopen.KeyStore().public_key())

    def verify():
        config = verifying.Config().use_elliptic_key_verifier(public_key=key)
        config.verify(package_copy, package_copy / "model.sig")

    verify()
    (package_copy / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="mismatch"):
        verify()


def test_no_bit_of_a_signature_file_can_change():
    key = SigningKey.generate()
    digests = {"a.json": "00" * 32, "b/c": "11" * 32}
    good = sign_files(digests, "name", key)
    assert signed_digests(good, key.public) == digests
    for at in range(len(good)):
        with pytest.raises(semiopen.SemiOpenError):
            signed_digests(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :], key.public)


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a//b", "a/./b", "a\\b", "a\nb"])
def test_a_signed_path_cannot_leave_the_package(name):
    key = SigningKey.generate()
    with pytest.raises(semiopen.FormatError, match="bad path"):
        signed_digests(sign_files({name: "00" * 32}, "name", key), key.public)


def test_an_envelope_opens_only_as_its_own_type_under_its_own_key():
    key = SigningKey.generate()
    challenge = Challenge(nonce="ab" * 16)
    envelope = key.sign(challenge)
    assert key.public.open(envelope, Challenge, "It") == challenge
    with pytest.raises(semiopen.FormatError, match="another kind"):
        key.public.open(envelope, GrantKeyCertificate, "It")
    with pytest.raises(semiopen.SignerError):
        SigningKey.generate().public.open(envelope, Challenge, "It")
    fields = json.loads(envelope.to_bytes())
    fields["payloadType"] = "application/vnd.semiopen.grant-key+json"
    with pytest.raises(semiopen.IntegrityError):
        key.public.open(Envelope.from_fields(fields, "It"), GrantKeyCertificate, "It")


def test_a_public_key_survives_windows_editors_and_a_private_one_is_refused(tmp_path):
    key = SigningKey.generate()
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "key").write_text(key.public.pem.decode(), encoding, newline="\r\n")
        assert read_public_key(tmp_path / "key") == key.public
    with pytest.raises(semiopen.FormatError, match="not a public key") as raised:
        PublicKey.load(key.private_der(), "It")
    assert base64.b64encode(key.private_der()).decode() not in str(raised.value)


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "pytorch_model.bin",
        "adapter_config.json",
        "added_tokens.json",
        "tokenizer.model",
        "other.py",
        "custom_generate/generate.py",
        "additional_chat_templates/tools.jinja",
    ],
)
def test_an_unsigned_file_that_a_loader_would_read_fails(package_copy, name):
    (package_copy / name).parent.mkdir(exist_ok=True)
    (package_copy / name).write_text("{}")
    assert semiopen.verify(package_copy).failures == [
        f"{name!r} is not signed, and a loader would read it."
    ]


def test_other_unsigned_files_are_ignored(package_copy):
    for name in (".gitattributes", ".cache/x.safetensors", "notes.txt", "._config.json"):
        (package_copy / name).parent.mkdir(exist_ok=True)
        (package_copy / name).write_text("x")
    result = semiopen.verify(package_copy)
    assert (result.ok, result.signer, result.open_weights) == (True, "trusted", "vendor")


def test_a_strangers_signature_is_unchecked_and_not_ok(package, new_home):
    result = semiopen.verify(package)
    assert (result.ok, result.signer) == (False, "unchecked")


def test_a_pipe_or_a_huge_file_as_manifest_is_refused_without_reading_it(package_copy):
    manifest = package_copy / "semiopen.json"
    os.truncate(manifest, 2**36)
    with pytest.raises(semiopen.FormatError, match="larger than the limit"):
        semiopen.inspect(package_copy)
    manifest.unlink()
    os.mkfifo(manifest)
    with pytest.raises(semiopen.FormatError, match="not a regular file"):
        semiopen.inspect(package_copy)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"a": 1, "a": 2}', "repeats a JSON key"),
        (b'{"a": NaN}', "NaN"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\xff", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"format": "semiopen.challenge", "format_version": true}', "format_version"),
        (b'{"format": "semiopen.challenge", "format_version": 1, "nonce": 5}', "nonce"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_documents_name_their_fault(text, cause):
    with pytest.raises(semiopen.FormatError, match=cause):
        Challenge.parse(text, "It")
