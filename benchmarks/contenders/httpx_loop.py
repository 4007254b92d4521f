"""The bare loop on one `httpx.AsyncClient`: what writing it yourself usually costs."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import httpx

from ..fixture import Ask, ChatSetup
from .bare import loop

IMPORTS = "import asyncio, json, httpx"


@asynccontextmanager
async def chat(setup: ChatSetup) -> AsyncIterator[Ask]:
    async def post(body: bytes, read: Callable[[str], None]) -> None:
        async with client.stream("POST", f"{setup.base_url}/chat/completions", content=body) as response:
            async for line in response.aiter_lines():
                read(line)

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    headers = {"content-type": "application/json"}
    async with httpx.AsyncClient(headers=headers, limits=limits, timeout=None, trust_env=False) as client:
        yield loop(setup, post)
