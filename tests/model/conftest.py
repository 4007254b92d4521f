import httpx
import pytest
from raw_http import Caller

from pyharness.model import Client


@pytest.fixture
async def client():
    client = Client()
    yield client
    await client.aclose()


@pytest.fixture(params=["asyncio", "httpx"])
async def ask(request, client):
    """Makes model calls, once over each transport."""
    async with httpx.AsyncHTTPTransport(verify=False) as transport:  # loading certificates is slow
        yield Caller(client, transport if request.param == "httpx" else None)
