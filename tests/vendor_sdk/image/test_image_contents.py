"""Which files get into an image, and which never do."""

import importlib.metadata
import lzma
import shutil
import sys
from pathlib import Path

import grimp
import pytest

import semiopen
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.bundle.contents import app_code
from semiopen.vendor_sdk.image.initrd.checks import refuse_programs
from semiopen.vendor_sdk.image.initrd.tree import Tree
from semiopen.vendor_sdk.image.initrd.unpacking import Members, add_drivers, add_wheels
from semiopen.vendor_sdk.image.inputs.gathering import Inputs
from semiopen.vendor_sdk.image.inputs.packages import open_deb, open_wheel
from semiopen.vendor_sdk.image.inputs.pins import pins_for
from semiopen.vendor_sdk.image.own_code import ENGINE_MODULES, modules_to_import, own_files
from support.image_inputs import KERNEL, make_deb, make_wheel


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "scratch/root")


def unpack_wheel(tree, folder, files):
    wheel = open_wheel(make_wheel(folder, "library", "1.0", files=files))
    add_wheels(tree, Inputs({}, {"library": wheel}, {}))


@pytest.mark.parametrize(
    ("engine", "libraries"),
    [
        ("onnx", {"cryptography", "numpy", "onnxruntime", "pydantic"}),
        ("torch", {"cryptography", "numpy", "pydantic", "torch", "transformers"}),
    ],
)
def test_it_holds_all_that_the_guest_and_its_engine_import_and_only_the_enclave(engine, libraries):
    files = own_files(engine)
    assert {f"opt/app/{name}": code for name, code in app_code().items()}.items() <= files.items()
    modules = set(modules_to_import(files, engine))
    # import-linter's reading of the source, which is independent of the builder's.
    graph = grimp.build_graph("semiopen", include_external_packages=True, cache_dir=None)
    imported = {
        name
        for module in modules - {"semiopen"}  # The image has a stub of the front door.
        for name in graph.find_modules_directly_imported_by(module)
    }
    other = {module for name, module in ENGINE_MODULES.items() if name != engine}
    assert imported - modules - sys.stdlib_module_names == libraries | other
    for folder in ("semiopen.runtime.enclave.guest", "semiopen.formats.image"):
        assert graph.find_descendants(folder) <= modules
    allowed = ["formats", "runtime.enclave", "runtime.process"]
    allowed += ["runtime.architecture", "runtime.compat"] * (engine == "torch")
    outside = {m for m in modules if not m.startswith(tuple(f"semiopen.{a}" for a in allowed))}
    assert outside == {"semiopen", "semiopen.runtime"}
    for name in libraries:
        pinned, tested = pins_for(engine)[name].version, importlib.metadata.version(name)
        assert pinned.partition("+")[0] == tested.partition("+")[0], "Run tools/lock_bundle.py."


def test_every_wheel_is_pinned_by_hash():
    pins = pins_for("onnx") | pins_for("torch")
    assert [name for name, pin in pins.items() if not pin.digests] == []
    assert pins["torch"].version.endswith("+cpu")


@pytest.mark.parametrize("name", ["../../../../../escaped", "/escaped", "a//b", "a\nb", "é"])
def test_a_member_cannot_name_a_place_outside_its_folder(tree, tmp_path, name):
    with pytest.raises(semiopen.FormatError, match=r"library-1\.0.* unsafe name"):
        unpack_wheel(tree, tmp_path, {name: "x"})
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("name", ["a/b", "a/b/c", "a"])
def test_no_package_replaces_anothers_file(tree, name):
    tree.add([("a/b", b"first")], "one")
    with pytest.raises(semiopen.FormatError, match=f"two holds {name}, whose place is taken"):
        tree.add([(name, b"second")], "two")
    assert (tree.root / "a/b").read_bytes() == b"first"


def test_a_link_is_followed_only_within_its_package(tmp_path):
    (tmp_path / "secret").write_text("the builder's")
    links = {"./lib/a.so.1": "a.so.1.2", "./lib/b.so": "/lib/a.so.1.2", "./lib/loop": "loop"}
    links |= {"./lib/out": str(tmp_path / "secret"), "./lib/up": "../../secret"}
    deb = open_deb(make_deb(tmp_path, "liba", files={"./lib/a.so.1.2": b"code"}, links=links))
    assert deb.files() == dict.fromkeys(["lib/a.so.1.2", "lib/a.so.1", "lib/b.so"], b"code")


def test_nothing_of_a_wheel_runs_at_start_or_comes_compiled(tree, tmp_path):
    unwanted = ["hook.pth", "library/__pycache__/a.pyc", "library-1.0.data/scripts/tool"]
    unpack_wheel(tree, tmp_path, dict.fromkeys([*unwanted, "library/a.py"], "x"))
    assert sorted(Path(name).name for name in tree.names) == ["METADATA", "WHEEL", "a.py"]


@pytest.mark.parametrize("name", ["library/sh", "library/disguised.so"])
def test_a_program_is_refused_whatever_its_name(tree, tmp_path, name):
    import numpy._core._multiarray_umath as extension

    tree.add([("real.so", Path(extension.__file__).read_bytes())], "numpy")
    refuse_programs(tree)
    unpack_wheel(tree, tmp_path, {name: Path(shutil.which("sh")).read_bytes()})
    with pytest.raises(semiopen.SemiOpenError, match=f"library-1.0.* the program /usr/.*{name}"):
        refuse_programs(tree)


def test_each_driver_sorts_after_those_that_it_needs(tree, tmp_path, monkeypatch):
    needs = {"a-guest": "z_core,middle", "middle": "z-core", "z-core": "", "unused": ""}
    files = {
        f"./lib/modules/{name}.ko.xz": lzma.compress(f"\0depends={others}\0".encode())
        for name, others in needs.items()
    }
    kernel = Members(open_deb(make_deb(tmp_path, KERNEL, files=files)))
    monkeypatch.setattr(layout, "DRIVERS", ("a-guest", "middle"))
    add_drivers(tree, kernel)
    assert tree.names == ["drivers/00-z_core.ko", "drivers/01-middle.ko", "drivers/02-a_guest.ko"]
    monkeypatch.setattr(layout, "DRIVERS", ("absent",))
    with pytest.raises(semiopen.FormatError, match="holds no driver absent"):
        add_drivers(tree, kernel)
