"""A mark that was ever made must be found for ever, and be made the same again."""

import dataclasses
import shutil

from safetensors.torch import load_file

import semiopen
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec
from semiopen.vendor_sdk.keys.mark_records import MarkRecord
from semiopen.vendor_sdk.marking.pattern import Pattern, label_of
from support.paths import TESTS

SAMPLE = TESTS / "vectors/mark-v1"


def test_scheme_1_draws_what_openssl_does():
    secret = "mark-" + "0" * 32
    record = MarkRecord(
        customer="Café", source_sha256="ab" * 32, secret=secret, scheme=1, spacing=64, created=0
    )
    pattern = Pattern.of(record, {secret: b"\x07" * 32})
    spec = TensorSpec(name="model.layers.1.w", dtype="BF16", shape=[3, 2, 2])
    label = label_of(TensorSource.from_bytes(spec, bytes(4) + bytes(range(20))), 2)
    # From the `openssl` command: HMAC-SHA-256 twice for each key, and then AES-256-CTR.
    offsets = bytes.fromhex("9fc6b4efdd886d53a449dae1705a1f072360")
    signs = bytes.fromhex("b6957d944bcac08773cc0d817b042f69092e")
    places = [64 * run + byte % 64 for run, byte in enumerate(offsets)]
    assert pattern.carriers(label, 18 * 64 + 63).tolist() == places
    sparsest = dataclasses.replace(pattern, spacing=256)
    assert sparsest.carriers(label, 512).tolist() == [offsets[0], 256 + offsets[1]]
    assert pattern.steps(label, 18).tolist() == [n.bit_count() - 4 for n in signs]


def test_the_sample_leak_is_traced_and_its_customer_marked_as_before(tmp_path, monkeypatch):
    package, store = TESTS / "vectors/release-0.1/package", tmp_path / "home/keys/keystore.json"
    store.parent.mkdir(parents=True)
    shutil.copyfile(SAMPLE / "keystore.json", store).chmod(0o600)
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "home"))
    (match,) = semiopen.trace(SAMPLE / "leak.safetensors", package).matches
    assert match.customer == "Café Ltd"
    copy = semiopen.mark(package, tmp_path / "copy", customer="Café Ltd").output
    ((name, leaked),) = load_file(SAMPLE / "leak.safetensors").items()
    assert load_file(copy / "model-00001-of-00001.safetensors")[name].equal(leaked)
