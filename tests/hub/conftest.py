import pytest

import semiopen
from support.hub import Hub
from support.hub_client import isolated_client


@pytest.fixture(autouse=True)
def client(tmp_path, fresh_processes):  # The hub client reads its settings as it is imported.
    with isolated_client(tmp_path / "hf-home"):
        yield


@pytest.fixture
def hub():
    with Hub(prefix="/models/hub", chunk_size=16 << 10) as hub:
        yield hub


@pytest.fixture
def push(hub, package):
    def push(folder=package, **options):
        usual = {"endpoint": hub.url, "token": hub.token}
        return semiopen.push(folder, "acme/tiny", **usual | options)

    return push


@pytest.fixture(scope="session")
def shallow_package(source, tmp_path_factory):
    """The same model as `package`, with one layer sealed in place of two."""
    folder = tmp_path_factory.mktemp("shallow") / "package"
    return semiopen.pack(source, folder, layers=1, allow_fewer_layers=True).output
