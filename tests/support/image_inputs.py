"""Made-up packages with the names that an image needs, and a real image's files."""

import io
import shutil
import subprocess
import tarfile
import zipfile
from urllib.parse import quote

from semiopen.formats.files import sha256_file
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.inputs.lock import Lock
from semiopen.vendor_sdk.image.inputs.pins import pins_for

KERNEL = "linux-image-6.12.1+deb12-cloud-amd64"


def make_deb(folder, name, version="1:1.0-1", architecture="amd64", files=None, links=None):
    control = f"Package: {name}\nVersion: {version}\nArchitecture: {architecture}\n"
    parts = {
        "debian-binary": b"2.0\n",
        "control.tar.gz": _tar({"./control": control.encode()}, {}),
        "data.tar.gz": _tar(files or {}, links or {}),
    }
    path = folder / f"{name}_{quote(version, safe='+~').lower()}_{architecture}.deb"
    with path.open("wb") as file:
        file.write(b"!<arch>\n")
        for part, data in parts.items():
            file.write(f"{part:<48}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2))
    return path


def make_wheel(folder, name, version, tag="py3-none-any", files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr(f"{stem}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        for member, data in (files or {}).items():
            archive.writestr(member, data)
    return path


def make_inputs(folder, engine="onnx"):
    folder.mkdir(parents=True)
    for name in (KERNEL, *recipe.FIRMWARE, *recipe.SYSTEM):
        make_deb(folder, name)
    for pin in pins_for(engine).values():
        make_wheel(folder, pin.name, pin.version)
    return folder


def write_lock(folder, **changes):
    fields = {
        "semiopen_version": "0.0.1",
        "engine": "onnx",
        "signer": "someone",
        "code_sha256": "0" * 64,
        "packages": {path.name: sha256_file(path) for path in folder.iterdir()},
    }
    (folder / "lock.json").write_bytes(Lock(**fields | changes).to_bytes())


def read_with_cpio(image, *options, cwd=None):
    """What GNU cpio prints for the image's initrd."""
    assert shutil.which("cpio") and shutil.which("zstd"), "Install cpio and zstd."  # noqa: PT018
    with subprocess.Popen(["zstd", "-dc", image / "initrd"], stdout=subprocess.PIPE) as unzipping:
        ended = subprocess.run(
            ["cpio", "--quiet", *options],
            stdin=unzipping.stdout,
            capture_output=True,
            cwd=cwd,
            env={"PATH": "/usr/bin:/bin", "TZ": "UTC"},
        )
    assert (ended.returncode, ended.stderr, unzipping.returncode) == (0, b"", 0)
    return ended.stdout


def unpack_with_cpio(image, folder):
    folder.mkdir()
    read_with_cpio(image, "--extract", "--nonmatching", "dev/*", cwd=folder)
    return folder


def _tar(files, links):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, target in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
