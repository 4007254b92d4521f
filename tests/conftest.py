import pytest

from benchmarks.cluster import running
from pyharness import Harness
from pyharness.testing import ScriptedEndpoint


def pytest_addoption(parser):
    parser.addoption("--postgresql", action="store_true", help="run the tests that use `db` on PostgreSQL")


def pytest_collection_modifyitems(config, items):
    if config.option.postgresql:
        items[:] = [
            each for each in items if "db" in each.fixturenames and not each.get_closest_marker("sqlite")
        ]


@pytest.fixture
def server():
    with ScriptedEndpoint() as server:
        yield server


@pytest.fixture(scope="session")
def cluster():
    with running(synced=False) as cluster:
        yield cluster


@pytest.fixture
def database(cluster):
    yield cluster.database()
    cluster.drop_databases()


@pytest.fixture
def db(tmp_path, request):
    return request.getfixturevalue("database") if request.config.option.postgresql else tmp_path / "runs.db"


@pytest.fixture
async def harness(db):
    async with Harness(db) as harness:
        yield harness
