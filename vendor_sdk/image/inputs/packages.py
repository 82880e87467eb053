"""Reading a Debian package or a wheel, with neither dpkg nor pip."""

import email.parser
import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from semiopen.formats.errors import FormatError
from semiopen.formats.files import open_regular

_AR_MAGIC = b"!<arch>\n"
_AR_HEADER_BYTES = 60
_DEBIAN_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9.+~:-]*")


@dataclass(frozen=True)
class Deb:
    path: Path
    name: str
    version: str
    architecture: str
    source: str  # Debian's advisories name this package, not the binary one.

    @property
    def file_name(self) -> str:
        """As in Debian's archive, whatever the file is called here."""
        return f"{self.name}_{self.version.rpartition(':')[2]}_{self.architecture}.deb"

    def files(self) -> dict[str, bytes]:
        """Its files by path. A link counts as a copy of its target, if the package has that."""
        return _tar_files(self.path, "data.tar")


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: str
    version: str

    @property
    def file_name(self) -> str:
        return unquote(self.path.name)  # curl saves a version's "+" as it is in the URL.

    def files(self, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
        with _reading(self.path), open_regular(self.path) as file, zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not member.is_dir() and is_wanted(member.filename):
                    yield member.filename, archive.read(member)


def open_deb(path: Path) -> Deb:
    control = _tar_files(path, "control.tar").get("control", b"")
    fields = email.parser.HeaderParser().parsestr(control.decode(errors="replace"))
    name, version, architecture = (
        fields.get(key, "") for key in ("Package", "Version", "Architecture")
    )
    source = fields.get("Source", name).partition(" ")[0]
    if not all(map(_DEBIAN_WORD.fullmatch, (name, version, architecture, source))):
        raise FormatError(f"{path} does not say which Debian package it is.", "Fetch it again.")
    return Deb(path, name, version, architecture, source)


def open_wheel(path: Path) -> Wheel:
    try:
        name, version, _, _ = parse_wheel_filename(unquote(path.name))
    except InvalidWheelFilename:
        raise FormatError(f"{path} is not named as a wheel is.", "Restore its name.") from None
    return Wheel(path, name, str(version))


def _tar_files(path: Path, part: str) -> dict[str, bytes]:
    files, links = {}, {}
    with (
        _reading(path),
        tarfile.open(fileobj=io.BytesIO(_ar_member(path, part)), mode="r|*") as tar,
    ):
        for member in tar:
            name = member.name.removeprefix("./")
            if member.issym():
                target = posixpath.join("/", posixpath.dirname(name), member.linkname)
                links[name] = posixpath.normpath(target).lstrip("/")
            elif member.islnk():
                links[name] = member.linkname.removeprefix("./")
            elif content := tar.extractfile(member):
                files[name] = content.read()
    return files | {name: files[target] for name, target in links.items() if target in files}


def _ar_member(path: Path, prefix: str) -> bytes:
    with open_regular(path) as file:
        if file.read(len(_AR_MAGIC)) != _AR_MAGIC:
            raise ValueError("it is not a Debian package")
        while header := file.read(_AR_HEADER_BYTES):
            if not header[48:58].strip().isdigit():
                break
            size = int(header[48:58])
            if header.startswith(prefix.encode()):
                return file.read(size)
            file.seek(size + size % 2, io.SEEK_CUR)
    raise ValueError(f"it has no {prefix}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        EOFError,
        ValueError,
        lzma.LZMAError,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(f"{path.name} cannot be unpacked: {error}.", "Fetch it again.") from None
