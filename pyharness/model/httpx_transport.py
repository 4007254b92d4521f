"""Feeds the parser from a caller's own httpx transport. Imported only when an endpoint has one."""

import httpx

from pyharness._core import Reader
from pyharness.model.address import Address
from pyharness.model.transport import CONNECT_SECONDS, Listener, Unreachable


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
        async for data in response.aiter_bytes():
            if reader.feed(data, listener):
                return
        reader.close(True, listener)
    except httpx.RequestError:
        reader.close(False, listener)
    finally:
        await response.aclose()
