"""The tools of an MCP server as an agent's tools, through the official SDK.

Each is a write, whatever the server says of it: its hints are not checked, and a wrong one would repeat an
effect. Nor does an error result mean that nothing happened, as servers report their crashes that way too.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from pyharness.errors import HarnessError, StepFailed, ToolError, UsageError
from pyharness.kernel.tool import Tool
from pyharness.model.address import Address, ClientCert, File, parse_address

MAX_TOOLS = 10_000


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    ca: File | None = None,
    client_cert: ClientCert | None = None,
    trust_errors: bool = False,
    timeout: float = 30.0,
) -> AsyncIterator[dict[str, Tool[..., Any]]]:
    """Connect to a URL, or start a command that is given as a list. Gives the server's tools by name.

    `trust_errors` says that the server has done nothing when it reports an error. `timeout` is to connect.
    """
    stack, address = AsyncExitStack(), None
    if isinstance(server, str):
        if env is not None:
            raise UsageError("env= is for a command: with a URL, give headers=")
        example = (
            'such as http://127.0.0.1:8000/mcp; or give a command as a list, such as ["python", "server.py"]'
        )
        address = parse_address(server, None, headers or {}, ca, client_cert, example)
        name = address.url + ("/" if urlsplit(server.strip()).path.endswith("/") else "")
        client = _over_http(name, address, stack)
    else:
        if not server or headers or ca or client_cert:
            raise UsageError("a command is a list of a program and its arguments, and takes only env=")
        name, *arguments = map(str, server)
        client = Client(StdioServerParameters(command=name, args=arguments, env=dict(env or {})))
    session = _Session(client, address.redact if address else str, trust_errors)
    # Not `async with stack`, whose task groups would wrap the caller's own exceptions.
    try:
        try:
            async with asyncio.timeout(timeout):
                await stack.enter_async_context(client)
                listed = await _list(client)
        except Exception as error:
            why = f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else session.explain(error)
            raise HarnessError(f"cannot get the tools of the MCP server {name} ({why}): check it") from None
        yield {each.name: session.tool(each) for each in listed}
    finally:
        session.loop = None
        await stack.aclose()


class _QueryTransport(httpx2.AsyncHTTPTransport):
    """Adds the URL's query, which may hold a key, below the client that logs each URL."""

    def __init__(self, address: Address) -> None:
        super().__init__(verify=address.origin[2] or False, trust_env=False)
        self._query = address.query

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, headers, extensions = f"{request.url}{self._query}", request.headers, request.extensions
        sent = httpx2.Request(
            request.method, url, headers=headers, stream=request.stream, extensions=extensions
        )
        return await super().handle_async_request(sent)


def _over_http(url: str, address: Address, stack: AsyncExitStack) -> Client:
    """The SDK's own HTTP client would obey proxy variables and follow redirects."""
    http = httpx2.AsyncClient(
        transport=_QueryTransport(address),
        headers=address.headers,
        timeout=httpx2.Timeout(30, read=None),  # a call is bounded by its step's timeout=
        trust_env=False,
        max_redirects=0,
    )
    stack.push_async_callback(http.aclose)
    return Client(streamable_http_client(url, http_client=http, keep_open_on_network_error=True))


async def _list(client: Client) -> list[types.Tool]:
    listed: list[types.Tool] = []
    cursor = None
    while len(listed) <= MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        listed += page.tools
        if not (cursor := page.next_cursor):
            return listed
    raise ValueError(f"it lists over {MAX_TOOLS} tools")


class _Session:
    def __init__(self, client: Client, redact: Callable[[str], str], trust_errors: bool) -> None:
        self.client, self.redact, self.trust_errors = client, redact, trust_errors
        self.loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()

    def tool(self, listed: types.Tool) -> Tool[..., Any]:
        async def call(**arguments: Any) -> Any:
            return await self.call(listed.name, arguments)

        call.__qualname__ = f"server{id(self):x}"  # so that no two servers share a circuit breaker
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", listed.name)[:64] or "_"
        return Tool.from_schema(name, listed.input_schema, call, description=listed.description or "")

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        if asyncio.get_running_loop() is not self.loop:
            raise ToolError(f"{name} can run only inside its `async with mcp_tools(...)`, on that event loop")
        try:
            result = await self.client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:  # or an unknown tool
                raise ToolError(self.explain(error)) from None
            failure: HarnessError = StepFailed(f"the MCP server gave no result for {name}")
            failure.detail = self.explain(error)
            raise failure from None
        text = "\n".join(map(_text, result.content))
        if not result.is_error:
            return text if text or result.structured_content is None else result.structured_content
        failure = (ToolError if self.trust_errors else StepFailed)(self.redact(text) or f"{name} failed")
        failure.retryable = False
        raise failure

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self.redact(str(error) or type(error).__name__)


def _text(block: types.ContentBlock) -> str:
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return str(text)
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
    return f"[{block.type} left out: only text can be shown]"
