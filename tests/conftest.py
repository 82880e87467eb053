import gc
import os
import subprocess
from pathlib import Path

import pytest

from support import forking
from support.paths import ROOT

pytest_plugins = [
    f"support.fixtures.{path.stem}"
    for path in sorted(Path(__file__).parent.glob("support/fixtures/[a-z]*.py"))
]
collect_ignore = ["floor"]  # Those need two environments, which `make test-floor` provides.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports millions of objects, which the collector need never look through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Late imports add as many, and every pack ends with a full collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        reason = "the public test material is not in ../shared"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return folder


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """Keeps every test away from the developer's own keys and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SEMIOPEN_")]:
            patch.delenv(name)
        patch.setenv("SEMIOPEN_HOME", str(tmp_path_factory.mktemp("vendor-home")))
        yield


@pytest.fixture(scope="session")
def vendor_home(clean_environment):
    """The home that tests share. A fixture that packs for several tests must ask for it."""
    return Path(os.environ["SEMIOPEN_HOME"])


@pytest.fixture(autouse=True)
def own_home(request, tmp_path_factory, monkeypatch):
    """All other tests start with an empty home, so that none packs a version of another's model."""
    if "vendor_home" not in request.fixturenames:
        monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session", autouse=True)
def quick_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "Popen", forking.ForkedPopen)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_writes():
    """No test cuts the power, so none need wait for the disk. A bad descriptor still fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def fresh_processes(monkeypatch):
    monkeypatch.setattr(forking, "is_on", False)


@pytest.fixture
def new_home(own_home, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
