"""What must hold of an image's files before they are measured."""

import re
import struct
from collections.abc import Iterable
from pathlib import Path

from semiopen.formats.errors import SemiOpenError
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.initrd.tree import Tree, finish
from semiopen.vendor_sdk.image.own_code import in_image

_ELF_MAGIC = b"\x7fELF"
_ET_EXEC, _PT_INTERP = 2, 3
_LIBRARY_NAME = re.compile(r".*\.(ko|so(\.[\w.]+)?)")
_LIBC = f"{recipe.LIBRARY_FOLDER}/libc.so.6"  # It can be run, and then prints its version.
_PRELOADED = Path("/etc/ld.so.preload")  # The builder's, which every loader obeys.
_SCRIPT = """\
import importlib, os, sys

sys.path.insert(0, sys.argv[1])
extensions = [name.partition(".")[0] for name in os.listdir(sys.argv[2])]
for module in extensions + sys.argv[3:]:
    importlib.import_module(module)
with open("/proc/self/maps", "rb") as maps:
    sys.stdout.buffer.write(maps.read())
"""


def refuse_programs(tree: Tree) -> None:
    """Only Python and its loader may be programs. A script is none, as it has no leave to run."""
    for name in tree.names:
        if name not in recipe.PROGRAMS and name != _LIBC and _is_program(tree.root / name):
            raise SemiOpenError(
                f"{tree.origin(name)} would put the program /{name} into the image.",
                "Take the package from where it is published.",
            )


def require_imports(tree: Tree, modules: Iterable[str], scratch: Path) -> None:
    """Import these and the standard extensions, with nothing but the image's own files."""
    folders = [tree.root / in_image(layout.APP), tree.root / recipe.STANDARD_FOLDER / "lib-dynload"]
    command = [tree.python, "-IB", "-c", _SCRIPT, *map(str, folders), *modules]
    scratch.mkdir()
    environment = {"HF_HUB_OFFLINE": "1", "HOME": str(scratch), "TMPDIR": str(scratch)}
    with tree.running(command, environment=environment) as process:
        maps = finish(process, "The image's Python cannot import the enclave")
    # The loader falls back on the builder's libraries, which the VM will not have.
    preloaded = _PRELOADED.read_text().split() if _PRELOADED.exists() else []
    excused = {Path(name).resolve().name for name in preloaded}
    for mapped in re.findall(r"^\S+ r-xp .*? (/.*)", maps.decode(errors="replace"), re.MULTILINE):
        path = Path(mapped)
        if not path.is_relative_to(tree.root) and path.name not in excused:
            raise SemiOpenError(
                f"The enclave needs the library {path.name}, which the image lacks.",
                f"Check that the inputs are Debian {recipe.RELEASE}'s.",
            )


def _is_program(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(64)
        if not header.startswith(_ELF_MAGIC):
            return False
        if len(header) < 64 or not _LIBRARY_NAME.fullmatch(path.name):
            return True
        kind, table, entry_bytes, entries = struct.unpack_from("<H14xQ14xHH", header, 16)
        file.seek(min(table, path.stat().st_size))
        segments = [int.from_bytes(file.read(entry_bytes)[:4], "little") for _ in range(entries)]
    return kind == _ET_EXEC or _PT_INTERP in segments
