"""A model on a server: settings only, checked and encoded once. It holds no socket and never changes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pyharness.errors import UsageError
from pyharness.model.address import Address, ClientCert, File, parse_address
from pyharness.model.price import Price

if TYPE_CHECKING:
    import httpx

_REFUSED_OPTIONS = {
    "messages": "pass history= to the run",
    "tools": "give them to the agent",
    "response_format": "give the agent output=",
    "stream": "replies are always streamed",
    "n": "one reply is read for each request",
    "max_completion_tokens": "use max_tokens, which every server honours",
    "extra_body": "pass each field as a keyword of its own",
    "extra_headers": "use headers=",
    "default_headers": "use headers=",
}
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")  # vLLM refuses a choice when there are no tools


@dataclass(frozen=True, init=False, eq=False)
class Endpoint:
    """`Endpoint("http://127.0.0.1:8080/v1", "qwen3", temperature=0)`. Other keywords are body fields."""

    url: str  # the base URL, without credentials
    model: str
    name: str  # how the journal and metrics call it
    timeout: float = field(repr=False)  # seconds for a whole call
    max_tokens: int | None = field(repr=False)
    price: Price | None = field(repr=False)
    transport: "httpx.AsyncBaseTransport | None" = field(repr=False)
    think_tags: str = field(repr=False)
    new_call_ids: bool = field(repr=False)
    schema_format: str = field(repr=False)
    _address: Address = field(repr=False)
    _fields: bytes = field(repr=False)
    _tool_fields: bytes = field(repr=False)

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        ca: File | None = None,
        client_cert: ClientCert | None = None,
        transport: "httpx.AsyncBaseTransport | None" = None,
        price: Price | None = None,
        timeout: float = 300,
        name: str | None = None,
        max_tokens: int | None = None,
        think_tags: Literal["paired", "open", "off"] = "paired",
        new_call_ids: bool = False,
        schema_format: Literal["openai", "tgi"] = "openai",
        **options: Any,
    ) -> None:
        address = parse_address(base_url, api_key, headers or {}, ca, client_cert)
        rules = {
            "model must be the name that the server knows it by": isinstance(model, str) and model.strip(),
            "name must be a str": isinstance(name, str | None),
            "timeout must be a number of seconds above 0": isinstance(timeout, int | float) and timeout > 0,
            "max_tokens must be a whole number above 0, or None": max_tokens is None
            or (type(max_tokens) is int and 0 < max_tokens < 2**32),
            "price must be a Price(input, output)": isinstance(price, Price | None),
            'think_tags must be "paired", "open" or "off"': think_tags in ("paired", "open", "off"),
            'schema_format must be "openai" or "tgi"': schema_format in ("openai", "tgi"),
            "transport must be an httpx.AsyncBaseTransport": transport is None
            or hasattr(transport, "handle_async_request"),
            "with transport=, set certificates on the transport": transport is None
            or not (ca or client_cert),
        }
        for rule, holds in rules.items():
            if not holds:
                raise UsageError(rule)
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]  # TGI takes only a list
        tool_options = {key: options.pop(key, None) for key in _TOOL_OPTIONS}
        standard = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        for key in options.keys() & _REFUSED_OPTIONS:
            raise UsageError(f"{key} is not an option of an Endpoint: {_REFUSED_OPTIONS[key]}")
        attributes = {
            "url": address.url,
            "model": model,
            "name": name or model,
            "timeout": timeout,
            "max_tokens": max_tokens,
            "price": price,
            "transport": transport,
            "think_tags": think_tags,
            "new_call_ids": bool(new_call_ids),
            "schema_format": schema_format,
            "_address": address,
            "_fields": encode_fields(standard | options),
            "_tool_fields": encode_fields(tool_options) + b',"tools":',
        }
        for key, value in attributes.items():
            object.__setattr__(self, key, value)


def encode_fields(fields: Mapping[str, Any]) -> bytes:
    """Members of a JSON object, each after a comma. `None` leaves a field out."""
    encoded = ""
    for key, value in fields.items():
        if value is not None:
            try:
                encoded += "," + json.dumps({key: value}, separators=(",", ":"), allow_nan=False)[1:-1]
            except (TypeError, ValueError, RecursionError) as error:
                raise UsageError(f"the option {key} cannot be sent as JSON: {error}") from None
    return encoded.encode()
