"""Feeds the parser from a caller's own httpx transport. Imported only when an endpoint has one."""

import asyncio
import contextlib

import httpx

from pyharness._core import Reader
from pyharness.model.address import Address
from pyharness.model.transport import CONNECT_SECONDS, Listener, Unreachable

_DRAIN_SECONDS = 0.05


async def exchange(
    transport: httpx.AsyncBaseTransport,
    address: Address,
    route: str,
    body: bytes | None,
    reader: Reader,
    listener: Listener | None,
) -> None:
    """POSTs `body`, or GETs if there is none, and returns when `reader` knows the outcome."""
    request = httpx.Request(
        "POST" if body else "GET",
        address.url + route + address.query,
        headers=address.headers,
        content=body,
        extensions={"timeout": {"connect": CONNECT_SECONDS}},
    )
    try:
        try:
            response = await transport.handle_async_request(request)
        except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
            # Most likely a kept connection that the server had closed. The transport does not say.
            response = await transport.handle_async_request(request)
    except (httpx.TransportError, OSError) as error:
        raise Unreachable from error
    try:
        reader.skip_framing(response.status_code, response.headers.get("retry-after"))
        body_pieces = response.aiter_bytes()
        async for data in body_pieces:
            if reader.feed(data, listener):
                break
        reader.close(True, listener)
        if not reader.failure:  # the transport keeps a connection only if the body was read to its end
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    await anext(body_pieces, None)
    except httpx.RequestError:
        reader.close(False, listener)
    finally:
        await response.aclose()
