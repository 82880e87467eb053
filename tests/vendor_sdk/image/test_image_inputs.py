"""What `enclave image` refuses before it builds, and that a refusal loses nothing."""

import dataclasses
import json
import re
import warnings
from unittest import mock

import pytest

import semiopen
from semiopen.formats.errors import NewerFormatError
from semiopen.formats.files import sha256_file
from semiopen.formats.signing import SigningKey
from semiopen.vendor_sdk.image.building import build_image
from semiopen.vendor_sdk.image.destination import check_destination
from semiopen.vendor_sdk.image.inputs import gathering
from semiopen.vendor_sdk.image.inputs.lock import read_lock
from semiopen.vendor_sdk.image.inputs.pins import pins_for
from semiopen.vendor_sdk.image.own_code import code_digest, own_files
from support.image_inputs import KERNEL, make_deb, make_inputs, make_wheel, write_lock
from support.paths import TESTS

pytestmark = pytest.mark.filterwarnings("ignore:The image that these inputs came with")

ROOT = SigningKey.generate().public
NUMPY = pins_for("onnx")["numpy"].version


@pytest.fixture
def inputs(tmp_path):
    return make_inputs(tmp_path / "inputs")


@pytest.fixture
def earlier(tmp_path):
    """The folder of an image, as far as its names go."""
    folder = make_inputs(tmp_path / "earlier" / "inputs")
    for path in folder.glob("*.deb"):
        path.rename(folder / path.name.replace("1%3a", ""))
    write_lock(folder)
    (folder.parent / "image.json").write_text("{}")
    return folder.parent


@pytest.fixture
def refused(tmp_path, tmp_path_factory):
    key = tmp_path_factory.mktemp("key") / "vendor.pem"
    key.write_bytes(ROOT.pem)

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def check(kind, words, output=tmp_path / "out", **options):
        before = everything()
        with pytest.raises(kind, match=words):
            build_image(output, **{"vendor_key": key} | options)
        assert everything() == before

    return check


@pytest.fixture
def any_hash(monkeypatch):
    pins = {
        name: dataclasses.replace(pin, digests=(mock.ANY,))
        for name, pin in pins_for("onnx").items()
    }
    monkeypatch.setattr(gathering, "pins_for", lambda _: pins)


@pytest.mark.parametrize("inside", ["", "inputs"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "libc6_.* changed after"),
        (lambda path: path.unlink(), "lacks libc6_.*, which its lock lists"),
        (lambda path: make_deb(path.parent, "dash"), "holds dash_.*does not list"),
        (lambda path: make_wheel(path.parent, "extra", "1"), "holds extra-1.*does not list"),
    ],
)
def test_inputs_must_be_as_their_lock_says(earlier, refused, change, words, inside):
    change(next(earlier.glob("inputs/libc6_*")))
    refused(semiopen.IntegrityError, words, inputs=earlier / inside)


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"format_version": 2}, NewerFormatError, "Upgrade semiopen"),
        ({"packages": {"../x.deb": "0" * 64}}, semiopen.FormatError, "malformed at 'packages"),
        ({"engine": "jax"}, semiopen.FormatError, "malformed at 'engine'"),
    ],
)
def test_a_bad_lock_is_not_taken_for_none(earlier, refused, fields, kind, words):
    lock = earlier / "inputs/lock.json"
    lock.write_text(json.dumps(json.loads(lock.read_text()) | fields))
    refused(kind, words, inputs=earlier)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lock_of_version_1_opens_however_it_was_saved(tmp_path, encoding):
    text = (TESTS / "vectors/image-lock-v1/lock.json").read_text()
    (tmp_path / "lock.json").write_text(text, encoding, newline="\r\n")
    lock = read_lock(tmp_path)
    assert (lock.engine, len(lock.packages)) == ("onnx", 26)
    assert lock.to_bytes(indent=2).decode() == text


def test_a_plain_folder_must_hold_one_of_each_package(inputs, refused):
    second = make_deb(inputs, "linux-image-6.12.2+deb12-cloud-amd64")
    refused(semiopen.SourceError, "6.12.1.* and .*6.12.2.*takes one", inputs=inputs)
    second.unlink()

    next(inputs.glob("numpy-*")).unlink()
    make_wheel(inputs, "numpy", NUMPY, "cp312-cp312-manylinux_2_28_x86_64")
    make_wheel(inputs, "numpy", NUMPY, "cp311-cp311-manylinux_2_28_aarch64")
    make_wheel(inputs, "numpy", "1.0")
    refused(semiopen.SourceError, f"3.11 on x86-64: numpy=={NUMPY}. Add", inputs=inputs)

    for name in (KERNEL, "zlib1g"):
        next(inputs.glob(f"{name}_*")).unlink()
    make_deb(inputs, "zlib1g", architecture="arm64")
    make_deb(inputs, "linux-image-6.12-cloud-amd64")
    refused(semiopen.SourceError, "amd64: the kernel behind linux-.*, zlib1g. Add", inputs=inputs)


def test_a_wheel_must_have_its_pinned_hash_even_if_a_lock_vouches_for_it(earlier, refused):
    refused(semiopen.IntegrityError, "annotated_types.*hash that this semiopen", inputs=earlier)


def test_torch_from_pypi_is_not_taken_for_the_cpu_build(tmp_path, refused):
    inputs = make_inputs(tmp_path / "inputs", "torch")
    cpu = next(inputs.glob("torch-*"))
    cpu.rename(inputs / cpu.name.replace("+cpu", ""))
    refused(semiopen.SourceError, r"\+cpu.*pytorch.org/whl/cpu", inputs=inputs, engine="torch")


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("libc6_*", lambda data: b"<html>Not found</html>", "not a Debian package"),
        ("libc6_*", lambda data: b"", "not a Debian package"),
        ("libc6_*", lambda data: data[:90], "has no control.tar"),
        ("libc6_*", lambda data: data[:160], "cannot be unpacked"),
        ("ovmf-amdsev_*", lambda data: data[:-30], "ovmf-amdsev.* cannot be unpacked"),
        ("libc6_*", lambda data: data, "ovmf-amdsev.* holds no usr/share/ovmf/OVMF.amdsev.fd"),
    ],
)
def test_a_damaged_package_is_named(inputs, refused, any_hash, name, damage, words):
    path = next(inputs.glob(name))
    path.write_bytes(damage(path.read_bytes()))
    refused(semiopen.FormatError, words, inputs=inputs)


def test_a_package_cannot_choose_where_it_is_kept(inputs, refused):
    make_deb(inputs, "libc6", "1/../../../escaped")
    refused(semiopen.FormatError, "does not say which Debian package", inputs=inputs)


def test_names_litter_and_spare_packages_make_no_difference(inputs, tmp_path, any_hash):
    plain = gathering.gather(inputs, None, "onnx", tmp_path / "first")
    next(inputs.glob("libc6_*")).rename(inputs / "libc (1).deb")
    wheel = next(inputs.glob("numpy-*"))
    wheel.rename(inputs / wheel.name.replace(".", "%2E", 1))
    for litter in ("._zstd.deb", ".DS_Store", "notes.txt"):
        (inputs / litter).write_text("litter")
    make_deb(inputs, "dash")
    with pytest.warns(semiopen.SemiOpenWarning, match="no use for dash_"):
        untidy = gathering.gather(inputs, None, "onnx", tmp_path / "second")
    kept = {path.name: sha256_file(path) for path in (tmp_path / "second").iterdir()}
    assert untidy.digests == plain.digests == kept
    assert "libc6_1.0-1_amd64.deb" in kept


def test_the_inputs_must_be_there(earlier, refused, tmp_path):
    refused(semiopen.SourceError, "is not a folder", inputs=tmp_path / "nowhere")
    (earlier / "inputs").rename(tmp_path / "elsewhere")
    refused(semiopen.SourceError, "has no inputs folder", inputs=earlier)
    refused(semiopen.SemiOpenError, "onnx or torch, not 'jax'", engine="jax")


def test_the_key_among_the_inputs_is_used_only_when_named(earlier, refused):
    (earlier / "inputs/root.pem").write_bytes(ROOT.pem)
    words = re.escape(f"--vendor-key {earlier}/inputs/root.pem")
    refused(semiopen.MissingKeyError, words, inputs=earlier, vendor_key=None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"signer": "other"}, f"had the root key other, and this one has {ROOT.fingerprint}"),
        ({"semiopen_version": "0.0.1"}, "was built by semiopen 0.0.1, and this is"),
        ({"code_sha256": "0" * 64}, "was built from other code"),
        ({"engine": "torch"}, "had the torch engine"),
    ],
    ids=["nothing", "key", "release", "code", "engine"],
)
def test_it_says_why_a_rebuild_will_differ(earlier, refused, change, words):
    same = {
        "signer": ROOT.fingerprint,
        "semiopen_version": semiopen.__version__,
        "code_sha256": code_digest(own_files("onnx")),
    }
    (earlier / "inputs/lock.json").unlink()
    write_lock(earlier / "inputs", **same | change)
    with warnings.catch_warnings(record=True, action="always") as caught:
        refused(semiopen.IntegrityError, "pins", inputs=earlier, engine="onnx")
    assert [words in str(each.message) for each in caught] == ([True] if words else [])


def test_only_an_image_is_replaced_and_only_when_asked(earlier, inputs, refused, tmp_path):
    refused(semiopen.SemiOpenError, "pass --overwrite", earlier, inputs=inputs)
    check_destination(earlier, overwrite=True)
    # A build that fails leaves the image, though it was both the inputs and the output.
    refused(semiopen.IntegrityError, "pins", earlier, inputs=earlier, overwrite=True)

    for mine in (earlier / "notes.txt", earlier / "inputs/mine.deb"):
        mine.write_text("mine")
        refused(semiopen.SemiOpenError, f"{mine.name}.*would be lost", earlier, overwrite=True)
        mine.unlink()
    (tmp_path / "image.json").write_text("{}")
    for other in (inputs, earlier / "inputs", earlier / "image.json", tmp_path):
        refused(semiopen.SemiOpenError, "never replaced", other, inputs=inputs, overwrite=True)
