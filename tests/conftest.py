import pytest

from pyharness import Harness
from pyharness.testing import ScriptedEndpoint


@pytest.fixture
def server():
    with ScriptedEndpoint() as server:
        yield server


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
async def harness(db):
    async with Harness(db) as harness:
        yield harness
