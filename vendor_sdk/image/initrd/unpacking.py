"""Taking from each package the files that the image needs."""

import lzma
import posixpath
import re
from collections.abc import Iterator, Mapping

from semiopen.formats.errors import FormatError
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.initrd.tree import Tree
from semiopen.vendor_sdk.image.inputs.gathering import Inputs
from semiopen.vendor_sdk.image.inputs.packages import Deb
from semiopen.vendor_sdk.image.own_code import in_image


class Members:
    """A Debian package's files, read once."""

    def __init__(self, deb: Deb) -> None:
        self.origin = deb.file_name
        self.files = deb.files()

    def one(self, pattern: str, what: str) -> bytes:
        found = [data for name, data in self.files.items() if re.fullmatch(pattern, name)]
        if len(found) != 1:
            raise FormatError(
                f"{self.origin} holds {'no' if not found else 'more than one'} {what}.",
                "Take the package from Debian's archive.",
            )
        return found[0]

    def at(self, name: str) -> bytes:
        return self.one(re.escape(name), name)

    def library(self, name: str) -> bytes:
        return self.one(rf"(usr/)?lib/x86_64-linux-gnu/{re.escape(name)}", name)


def add_system(tree: Tree, inputs: Inputs) -> None:
    for package, names in recipe.LIBRARIES.items():
        members = Members(inputs.debs[package])
        files = {f"{recipe.LIBRARY_FOLDER}/{name}": members.library(name) for name in names}
        if package == recipe.LIBC:
            files[recipe.LOADER] = members.library(posixpath.basename(recipe.LOADER))
        tree.add(files.items(), members.origin)
    members = Members(inputs.debs[recipe.INTERPRETER])
    tree.add([(recipe.PYTHON, members.at(recipe.PYTHON))], members.origin)
    for package in recipe.STANDARD_LIBRARY:
        members = Members(inputs.debs[package])
        tree.add(_standard_modules(members.files), members.origin)


def add_wheels(tree: Tree, inputs: Inputs) -> None:
    for wheel in inputs.wheels.values():
        files = wheel.files(lambda name: not recipe.UNUSED_IN_WHEELS.match(name))
        tree.add(((f"{recipe.SITE_FOLDER}/{name}", data) for name, data in files), wheel.file_name)
        if wheel.name == "torch":
            tree.add([(recipe.EMPTY_FOR_TORCH, b"")], wheel.file_name)


def add_drivers(tree: Tree, kernel: Members) -> None:
    """The guest's drivers and those that they need, numbered in the order in which they load."""
    ordered: dict[str, bytes] = {}

    def need(driver: str) -> None:
        name = driver.replace("-", "_")  # The kernel takes the two for the same letter.
        if name not in ordered:
            file_name = re.escape(name).replace("_", "[-_]")
            module = lzma.decompress(kernel.one(rf".*/{file_name}\.ko\.xz", f"driver {driver}"))
            # A package has no modules.dep until it is installed, but each module has its own list.
            for listed in re.findall(rb"\0depends=([^\0]+)", module):
                for other in listed.decode().split(","):
                    need(other)
            ordered[name] = module

    for driver in layout.DRIVERS:
        need(driver)
    for number, (name, module) in enumerate(ordered.items()):
        path = layout.DRIVER_FOLDER / f"{number:02}-{name}.ko"
        tree.add([(in_image(path), module)], kernel.origin)


def _standard_modules(files: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
    for name, data in files.items():
        inside = name.removeprefix(f"{recipe.STANDARD_FOLDER}/")
        if inside != name and not recipe.UNUSED_STANDARD.match(inside):
            yield name, data
