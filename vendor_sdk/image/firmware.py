"""Restricting the firmware under the image's own Python.

The edit ends by compressing the firmware's drivers again, and another liblzma than the locked one
could give other bytes.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import sevsnpmeasure

import semiopen
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.image.initrd.tree import Tree, finish
from semiopen.vendor_sdk.image.own_code import in_image
from semiopen.vendor_sdk.measuring.restriction import restrict

# What the edit needs and the image lacks is plain Python, which it borrows from the builder.
_SCRIPT = f"""\
import pathlib, sys

ours, libraries, firmware = sys.argv[1:]
sys.path += [{in_image(layout.APP)!r}, libraries]
import semiopen
semiopen.__path__.append(ours)
from semiopen.formats.errors import SemiOpenError
from {restrict.__module__} import {restrict.__name__} as restrict

try:
    sys.stdout.buffer.write(restrict(pathlib.Path(firmware).read_bytes()))
except SemiOpenError as error:
    sys.exit(error.message)
"""


def restricted(tree: Tree, stock: Mapping[str, bytes], scratch: Path) -> dict[str, bytes]:
    borrowed = [Path(semiopen.__file__).parent, Path(next(iter(sevsnpmeasure.__path__))).parent]
    command = [tree.python, "-IB", "-c", _SCRIPT, *map(os.path.abspath, borrowed)]
    scratch.mkdir()
    with ExitStack() as stack:
        processes = {}
        for name, firmware in stock.items():
            (scratch / name).write_bytes(firmware)
            processes[name] = stack.enter_context(tree.running([*command, scratch / name]))
        return {name: finish(each, f"{name} cannot be made") for name, each in processes.items()}
