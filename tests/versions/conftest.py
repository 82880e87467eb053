import copy

import pytest
import torch

import semiopen
from support.deployment import deployed
from support.tiny import save_model


@pytest.fixture
def site(source, tmp_path):
    with deployed(tmp_path, source, "torch") as deployment:
        yield deployment


@pytest.fixture
def as_builder(site, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))


@pytest.fixture(scope="session")
def later_source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("later") / "tiny-llama", seed=5)


@pytest.fixture(scope="session")
def later_package(later_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("later") / "package"
    return semiopen.pack(later_source, folder, layers=2, name="later", version="v2").output


@pytest.fixture(scope="session")
def later_model(later_package):
    return semiopen.SemiOpenModel.from_pretrained(later_package)


@pytest.fixture(scope="session")
def rekeyed(package, tmp_path_factory):
    return semiopen.rekey(package, tmp_path_factory.mktemp("rekeyed") / "package").output


@pytest.fixture
def tuned(model, tmp_path):
    """A fine-tune of `package`, and the folder that it is saved in."""
    tuned = copy.deepcopy(model)
    with torch.no_grad():
        tuned.model.layers[3].mlp.up_proj.weight.mul_(1.5)
    tuned.save_pretrained(tmp_path / "tuned")
    return tuned, tmp_path / "tuned"
