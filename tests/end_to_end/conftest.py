import pytest


@pytest.fixture(autouse=True)
def real_children(fresh_processes):
    """Every command and enclave here starts as it does for a user, never by a fork of pytest."""
