"""A real image: the same bytes from another builder, and what other programs find in it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from urllib.parse import unquote

import pytest

import semiopen
from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import BOOT_FILES, open_image
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.initrd.checks import require_imports
from semiopen.vendor_sdk.image.initrd.tree import Tree
from semiopen.vendor_sdk.measuring.ovmf import unpack_drivers
from support.image_inputs import read_with_cpio, unpack_with_cpio

pytestmark = pytest.mark.system

OVMF = "usr/share/ovmf"
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


@pytest.fixture(scope="module")
def unpacked(image, tmp_path_factory):
    return unpack_with_cpio(image, tmp_path_factory.mktemp("initrd") / "root")


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): sha256_file(path) for path in files}


def another_builder(environment):
    """The system's Python and no privilege, as far as this machine allows."""
    users = [NOBODY, {}] if os.getuid() == 0 else [{}]
    for user in users:
        for python in ("/usr/bin/python3", sys.executable):
            command = [python, "-c", "import semiopen.vendor_sdk.image.building"]
            try:
                subprocess.run(command, env=environment, cwd="/", check=True, **user)
            except (OSError, subprocess.CalledProcessError):
                continue
            if user != users[0]:
                warnings.warn("No other user can read this installation.", stacklevel=1)
            return python, user
    pytest.fail("No Python can import the builder.")


def test_a_customer_rebuilds_the_same_bytes_offline(image):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users.
        folder = Path(name)
        shutil.copytree(Path(semiopen.__file__).parent, folder / "site/semiopen")
        (folder / "site/semiopen/formats/image/._disk.py").write_text("litter")
        theirs = shutil.copytree(image, folder / "the vendor's")
        (scratch := folder / "scratch: é").mkdir()
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o777)
        libraries = [path for path in sys.path if path.endswith("site-packages")]
        environment = {
            "PATH": "/nowhere",  # No apt, dpkg, zstd or cpio.
            "PIP_NO_INDEX": "1",
            "PYTHONPATH": os.pathsep.join([str(folder / "site"), *libraries]),
            "PYTHONOPTIMIZE": "1",
            "PYTHONHASHSEED": "7",
            "SOURCE_DATE_EPOCH": "1000000",
            "ZSTD_CLEVEL": "1",
            "TZ": "Pacific/Auckland",
            "LC_ALL": "POSIX",
            "HOME": str(folder / "home"),
            "TMPDIR": str(scratch),
        }
        python, user = another_builder(environment)
        command = [python, "-m", "semiopen", "enclave", "image", "-o", theirs.name, "--overwrite"]
        command += ["--inputs", theirs.name, "--vendor-key", theirs / "inputs/root.pem", "--json"]
        (theirs / "cmdline").write_text("init=/bin/sh")  # Not what its description says.
        ended = subprocess.run(
            command, env=environment, cwd=folder, umask=0o077, capture_output=True, **user
        )
        assert ended.returncode == 0, ended.stderr
        assert b"Warning" not in ended.stderr
        assert digests(theirs) == digests(image)
        assert (theirs / "initrd").stat().st_uid == user.get("user", os.getuid())
        assert {path.name for path in folder.iterdir()} == {"site", scratch.name, theirs.name}
        assert not list(scratch.iterdir())

    described = json.loads((image / "image.json").read_text())
    shown = {key: described[key] for key in ("signer", "engine", "files", "sev_snp", "tdx")}
    assert json.loads(ended.stdout) == shown | {"output": str(theirs), "differing": ["cmdline"]}


def test_cpio_finds_no_program_but_python_and_nothing_of_the_builder(image):
    listing = read_with_cpio(image, "--list", "--verbose", "--numeric-uid-gid").decode()
    lines = re.findall(r"^(\S+) +1 0 +0 +(\d[\d, ]*) Jan  1  1970 (.*)", listing, re.MULTILINE)
    assert len(lines) == listing.count("\n") > 1000
    modes = {name: mode for mode, _, name in lines}
    assert set(modes.values()) == {"drwxr-xr-x", "-rw-r--r--", "-rwxr-xr-x", "crw-------"}
    programs = {name for name, mode in modes.items() if mode == "-rwxr-xr-x"}
    assert programs == {"init", "usr/bin/python3.11", "lib64/ld-linux-x86-64.so.2"}
    devices = {name: tuple(map(int, size.split(","))) for _, size, name in lines if "," in size}
    assert devices == layout.DEVICES
    tops = {name for name in modes if "/" not in name}
    assert tops == {*layout.EMPTY_FOLDERS, "drivers", "init", "lib64", "opt", "usr"}
    pages = sum(-(-int(size) // 4096) for _, size, _ in lines if "," not in size)
    assert open_image(image).description.unpacked_bytes == 4096 * pages


def test_the_files_are_those_of_the_packages(image, image_home, unpacked, tmp_path):
    for name in ("python3.11-minimal", "libssl3", "ovmf-amdsev", "ovmf-generic"):
        deb = next(image.glob(f"inputs/{name}_*"))
        subprocess.run(["dpkg-deb", "--extract", deb, tmp_path], check=True)
    for name in ("usr/bin/python3.11", "usr/lib/x86_64-linux-gnu/libcrypto.so.3"):
        assert (unpacked / name).read_bytes() == (tmp_path / name).read_bytes()
    for ours, theirs in (("ovmf-snp.fd", "OVMF.amdsev.fd"), ("ovmf-tdx.fd", "OVMF.fd")):
        built, stock = (image / ours).read_bytes(), (tmp_path / OVMF / theirs).read_bytes()
        packed = unpack_drivers(stock).place
        assert built != stock
        assert built == stock[: packed.start] + built[packed] + stock[packed.stop :]
    assert (image / "cmdline").read_text().split(" ") == list(layout.KERNEL_OPTIONS)
    assert (unpacked / "opt/app/root.pem").read_text() == semiopen.KeyStore(image_home).public_key()

    sources = list(unpacked.glob("opt/**/*.py"))
    assert len(sources) == len(list(unpacked.glob("opt/**/*.pyc")))
    names = sorted(["init", *(str(path.relative_to(unpacked)) for path in sources)])
    sums = subprocess.run(["sha256sum", *names], cwd=unpacked, capture_output=True).stdout
    lock = json.loads((image / "inputs/lock.json").read_text())
    assert lock["code_sha256"] == hashlib.sha256(sums).hexdigest()


def test_the_lock_and_the_sbom_list_exactly_the_inputs(image):
    kept = digests(image / "inputs")
    del kept["lock.json"], kept["root.pem"]
    assert json.loads((image / "inputs/lock.json").read_text())["packages"] == kept
    expected = {}
    for name, digest in kept.items():
        if name.endswith(".deb"):
            form = "--showformat=pkg:deb/debian/${Package}@${Version}"
            command = ["dpkg-deb", "--show", form, image / "inputs" / name]
            expected[subprocess.check_output(command, text=True)] = digest
        else:
            project, version = name.split("-")[:2]
            expected[f"pkg:pypi/{project.replace('_', '-')}@{version}"] = digest
    *listed, ours = json.loads((image / "sbom.cdx.json").read_text())["components"]
    found = {unquote(c["purl"].partition("?")[0]): c["hashes"][0]["content"] for c in listed}
    assert (found, len(listed)) == (expected, len(expected))
    assert (ours["name"], ours["version"]) == ("semiopen", semiopen.__version__)
    for name in ("inputs/lock.json", "sbom.cdx.json", "image.json"):
        assert not re.search(r"://|/tmp/|/home/", (image / name).read_text())
    tops = {path.name for path in image.iterdir()}
    assert tops == {*BOOT_FILES, "image.json", "sbom.cdx.json", "inputs"}


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        # This machine has that library, and the loader falls back on it.
        (f"{recipe.LIBRARY_FOLDER}/liblzma.so.5", "needs the library liblzma.so.5"),
        (f"{recipe.STANDARD_FOLDER}/ctypes", "No module named 'ctypes'"),
    ],
)
def test_the_build_notices_what_the_vm_would_lack(unpacked, tmp_path, lost, words):
    modules = ["semiopen.runtime.enclave.guest.init"]
    require_imports(Tree(unpacked), modules, tmp_path / "whole")
    (unpacked / lost).rename(tmp_path / "lost")
    try:
        with pytest.raises(semiopen.SemiOpenError, match=words):
            require_imports(Tree(unpacked), modules, tmp_path / "lacking")
    finally:
        (tmp_path / "lost").rename(unpacked / lost)
