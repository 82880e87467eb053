"""semiopen's own files in an image: the bundle's, the guest's, and all that these import."""

import ast
import hashlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

import semiopen
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.bundle.contents import app_code
from semiopen.vendor_sdk.image import recipe

GUEST_MODULE = "semiopen.runtime.enclave.guest.init"
ENGINE_MODULES: dict[recipe.Engine, str] = {
    "onnx": "semiopen.runtime.enclave.engines.onnx_engine",
    "torch": "semiopen.runtime.enclave.engines.torch_engine",
}

_WHOLE_FOLDERS = ("semiopen/formats/image", "semiopen/runtime/enclave/guest")
# The kernel passes a script's interpreter one argument: isolated, and writing no bytecode.
_INIT = f"""\
#!/{recipe.PYTHON} -IB
import sys

sys.path.insert(0, "{layout.APP}")
from {GUEST_MODULE} import main

main()
"""


def own_files(engine: recipe.Engine) -> dict[str, bytes]:
    """By their paths in the image. The root key is not among them."""
    installed = Path(semiopen.__file__).parent.parent
    app = app_code()
    for folder in _WHOLE_FOLDERS:
        for path in (installed / folder).rglob("*.py"):
            if path.stem.isidentifier():
                app[path.relative_to(installed).as_posix()] = path.read_bytes()
    # The choice of engine imports either, but only where that engine's library is installed.
    other_engines = tuple(_other_engines(engine))
    unread = list(app.values())
    while unread:
        for module in _imports(unread.pop()):
            if module.startswith("semiopen.") and not module.startswith(other_engines):
                for name in _files_of(module):
                    if name not in app and (installed / name).is_file():
                        app[name] = (installed / name).read_bytes()
                        unread.append(app[name])
    placed = {in_image(layout.APP / name): source for name, source in app.items()}
    return placed | {recipe.INIT: _INIT.encode()}


def modules_to_import(files: Collection[str], engine: recipe.Engine) -> list[str]:
    """All of semiopen's modules among these files, but for the engine that has no library there."""
    app = f"{in_image(layout.APP)}/"
    modules = {
        name.removeprefix(app).removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name in files
        if name.startswith(f"{app}semiopen/")
    }
    return sorted(modules - _other_engines(engine) | {GUEST_MODULE, ENGINE_MODULES[engine]})


def code_digest(files: Mapping[str, bytes]) -> str:
    """The digest of what `sha256sum` prints for these files, in order of name."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def in_image(path: Path) -> str:
    return path.relative_to("/").as_posix()


def _other_engines(engine: recipe.Engine) -> set[str]:
    return {module for name, module in ENGINE_MODULES.items() if name != engine}


def _imports(source: bytes) -> Iterator[str]:
    """Every dotted name that may be a module. The project has no relative imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _files_of(module: str) -> Iterator[str]:
    """Where the module, and each package above it, would be."""
    path = PurePosixPath(*module.split("."))
    for each in (path, *path.parents[:-1]):
        yield from (f"{each}.py", f"{each}/__init__.py")
