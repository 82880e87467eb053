import pytest

from support.deployment import deployed


@pytest.fixture
def site(source, tmp_path):
    """With no graph, which is slow to export, since no enclave runs here."""
    with deployed(tmp_path, source, engine="torch") as deployment:
        yield deployment
