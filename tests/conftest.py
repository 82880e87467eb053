import gc
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import semiopen
from semiopen.vendor_sdk import lineage
from support import forking


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports millions of objects, which the collector need never look through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        reason = "the public test material is not in ../shared"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return folder


@pytest.fixture(scope="session", autouse=True)
def vendor_home(tmp_path_factory):
    """Keeps every test away from the developer's own keys and settings."""
    home = tmp_path_factory.mktemp("vendor-home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SEMIOPEN_")]:
            patch.delenv(name)
        patch.setenv("SEMIOPEN_HOME", str(home))
        yield home


@pytest.fixture(autouse=True)
def no_earlier_versions(vendor_home, monkeypatch):
    """Tests share a home and their sources' names, but none packs a version of another's model."""
    others, is_named = semiopen.KeyStore(vendor_home).catalog().seals, lineage._is_named
    monkeypatch.setattr(
        lineage, "_is_named", lambda seal, name: seal.seal_id not in others and is_named(seal, name)
    )


@pytest.fixture(scope="session", autouse=True)
def quick_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "Popen", forking.ForkedPopen)
        yield


@pytest.fixture
def fresh_processes(monkeypatch):
    monkeypatch.setattr(forking, "is_on", False)


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    from support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("source") / "tiny-llama")


@pytest.fixture(scope="session")
def package(source, tmp_path_factory):
    """The tiny Llama with two layers sealed. Tests that change it take `package_copy`."""
    return semiopen.pack(source, tmp_path_factory.mktemp("packed") / "package", layers=2).output


@pytest.fixture
def package_copy(package, tmp_path):
    return Path(shutil.copytree(package, tmp_path / "copy"))


@pytest.fixture(scope="session")
def stock(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source)


@pytest.fixture(scope="session")
def torch_model(package):
    """Also keeps the enclave of `package` running, for every other load of it to share."""
    return semiopen.SemiOpenModel.from_pretrained(package)


@pytest.fixture(scope="session")
def model(torch_model):
    return torch_model


@pytest.fixture(scope="session")
def onnx_package(source, tmp_path_factory):
    from support.engines import pack_for

    return pack_for("onnx", source, tmp_path_factory.mktemp("onnx") / "package")


@pytest.fixture(scope="session")
def onnx_model(onnx_package):
    from support.engines import load_on

    return load_on("onnx", onnx_package)
