"""A shop as an MCP server: on stdio, or on HTTP if it is given a port. Refunds are lines in refunds.txt."""

import os
import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def lookup(order: int, ctx: str = "") -> str:
    """Fetch an order's status."""
    if order == 0:
        raise ToolError("there is no order 0")
    return f"shipped{ctx}"


@server.tool()
def refund(order: int, then: str = "answer") -> str:
    with Path(os.environ["SHOP"], "refunds.txt").open("a") as refunds:
        print(order, file=refunds)
    if then == "raise":
        raise RuntimeError
    if then == "die":
        os._exit(1)
    return "refunded"


@server.tool(name="shop/label")
def label() -> list:
    return [f"key: {os.environ.get('HOST_KEY')}", Image(data=b"\x89PNG", format="png")]


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
