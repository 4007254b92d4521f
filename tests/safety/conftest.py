import pytest

from pyharness import Harness


@pytest.fixture
async def memory():
    """For tests with a short time limit, which a slow disk must not use up."""
    async with Harness(":memory:") as harness:
        yield harness
