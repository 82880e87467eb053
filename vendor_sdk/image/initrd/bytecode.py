"""Compiling the image's modules with its own interpreter, so that the builder's does not matter."""

import json
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.initrd.tree import Tree, finish

# Not the number of cores: a file's bytecode can depend on what its process compiled before it.
_PROCESSES = 4
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    # The compiler works out powers of constants, which libm may round otherwise on another CPU.
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX,-AVX2,-FMA,-FMA4",
}
_SCRIPT = """\
import json, py_compile, sys

for source, target in json.load(sys.stdin):
    try:
        py_compile.compile(
            source, target, "/" + source, doraise=True,
            invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
        )
    except py_compile.PyCompileError as error:
        # Libraries ship modules for later Pythons, and import them only there.
        if not isinstance(error.exc_value, SyntaxError):
            raise
"""


def add_bytecode(tree: Tree, scratch: Path) -> None:
    """The files go to `scratch` first, so that no process imports what another has just written."""
    sources = [name for name in tree.names if name.endswith(".py")]
    targets = {source: scratch / f"{number}.pyc" for number, source in enumerate(sources)}
    scratch.mkdir()
    command = [tree.python, "-B", "-P", "-S", "-W", "ignore", "-c", _SCRIPT]
    with ExitStack() as stack:
        processes = []
        for share in range(_PROCESSES):
            jobs = scratch / f"{share}.json"
            jobs.write_text(
                json.dumps([(name, str(targets[name])) for name in sources[share::_PROCESSES]])
            )
            stdin = stack.enter_context(jobs.open("rb"))
            processes.append(
                stack.enter_context(tree.running(command, environment=_ENVIRONMENT, stdin=stdin))
            )
        for process in processes:
            finish(process, "The image's Python cannot compile its modules")
    for source, target in targets.items():
        if target.exists():
            tree.add([(_cached(source), target.read_bytes())], tree.origin(source))
            target.unlink()


def _cached(source: str) -> str:
    path = PurePosixPath(source)
    tag = "cpython-{}{}".format(*recipe.PYTHON_VERSION)
    return f"{path.parent}/__pycache__/{path.stem}.{tag}.pyc"
