import shutil

import pytest

import semiopen
from support.deployment import SIMULATED, deployed


class Office:
    """A builder's home that holds its own ledger."""

    def __init__(self, home, package, folder):
        self.home, self.package, self.folder = home, package, folder

    @property
    def ledger(self):
        """Afresh each time, as a command has it."""
        return semiopen.Licensing(self.home)

    def new_path(self):
        return self.folder / f"license-{len(list(self.folder.glob('license-*')))}.json"

    def issue(self, customer="Acme", output=None, **terms):
        usual = {"expires": "30d", "tokens": 1000, **SIMULATED}
        output = output or self.new_path()
        return self.ledger.issue(self.package, output, customer=customer, **usual | terms).terms


@pytest.fixture(scope="session")
def packed_once(source, clean_environment, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("packed-once"), source, "torch") as site:
        return site


@pytest.fixture
def office(packed_once, tmp_path):
    home = shutil.copytree(packed_once.builder_home, tmp_path / "home")
    return Office(home, packed_once.package, tmp_path)
