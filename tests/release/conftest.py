import pytest

from support.deployment import deployed


@pytest.fixture
def site(source, tmp_path):
    with deployed(tmp_path, source) as deployment:
        yield deployment
