import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        reason = "the public test material is not in ../shared"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return folder
