import pytest

import semiopen
from support.victim import save_base_and_victim


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    save_base_and_victim(folder)
    return folder


@pytest.fixture(scope="session")
def small(world):
    """Options under which a trained attack takes about a second."""
    sizes = {"queries": "8k", "length": 32, "eval_tokens": 1024}
    return sizes | {"data": world / "text.txt", "train_from": "random"}


@pytest.fixture
def audit(world, small, tmp_path, new_home):
    def run(source=world / "victim", output=tmp_path / "out", **options):
        return semiopen.audit(source, output, **small | options)

    return run
