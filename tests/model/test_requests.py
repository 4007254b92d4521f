"""What an endpoint accepts, and the bytes that go to the server."""

import base64
import dataclasses
import json
from decimal import Decimal
from types import MappingProxyType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_http import HI, RawServer, answer

from pyharness._core import encode_history, text_message, tool_message
from pyharness.errors import UsageError
from pyharness.model import Endpoint, Price

URL = "http://127.0.0.1:8080/v1"  # never contacted
STANDARD = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def sent(ask):
    async def send(messages=HI, options=None, url=lambda url: url, **arguments):
        async with RawServer(answer("A")) as server:
            endpoint = Endpoint(url(server.url), "m", transport=ask.transport, **options or {})
            await ask.client.complete(endpoint, messages, **arguments)
        [(_, head, body)] = server.requests
        return head, json.loads(body)

    return send


async def test_options_headers_and_the_key_reach_the_server(sent):
    extra = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    options = {"api_key": "secret\n", "headers": {"X-Team": "a"}, "stop": "é", "seed": None, **extra}
    head, body = await sent(options=options, url=lambda url: f" {url}/?v=1")
    assert head.startswith("POST /v1/chat/completions?v=1 HTTP/1.1\r\n")
    assert {"authorization: Bearer secret", "x-team: a"} <= set(head.splitlines())
    assert body == {"messages": [{"role": "user", "content": "Hi"}], "stop": ["é"], **STANDARD, **extra}


async def test_a_password_in_the_url_becomes_basic_authentication(sent):
    head, _ = await sent(url=lambda url: url.replace("//", "//me:p%40ss@"))
    assert f"authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in head.splitlines()


async def test_tool_options_are_sent_only_with_tools(sent):
    options = {"tool_choice": "auto"}
    assert (await sent(options=options, tools=b"[]"))[1].keys() == {"messages", *STANDARD}
    body = (await sent(options=options, tools=b'[{"type":"function"}]'))[1]
    assert (body["tools"], body["tool_choice"]) == ([{"type": "function"}], "auto")


async def test_a_schema_is_wrapped_as_the_server_wants_it(sent):
    schema = {"description": "100%"}
    body = (await sent(response_format=json.dumps(schema).encode()))[1]
    assert body["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": schema},
    }
    body = (await sent(options={"schema_format": "tgi"}, response_format=json.dumps(schema).encode()))[1]
    assert body["response_format"] == {"type": "json", "value": schema}


@pytest.mark.parametrize(
    ("own", "asked", "limit"), [(None, None, None), (9, None, 9), (9, 5, 5), (9, 50, 9), (None, 5, 5)]
)
async def test_a_call_can_lower_the_token_limit_but_not_raise_it(sent, own, asked, limit):
    assert (await sent(options={"max_tokens": own}, max_tokens=asked))[1].get("max_tokens") == limit


async def test_adjacent_system_messages_and_adjacent_user_messages_are_merged(sent):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    turns = [
        ("system", "a"),
        ("system", 'b"}'),
        ("user", "c\\"),
        ("user", ""),
        ("user", "d"),
        ("assistant", "e"),
    ]
    messages = [text_message(*turn) for turn in turns] + HI + encode_history([picture]) + HI
    contents = [message["content"] for message in (await sent(messages))[1]["messages"]]
    assert contents == ['a\n\nb"}', "c\\\n\n\n\nd", "e", "Hi", picture["content"], "Hi"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *[({"base_url": url}, "no default") for url in ("", None)],
        *[
            ({"base_url": url}, "http://")
            for url in ("host:80/v1", "ftp://h", "http://", "http://h:x", "http://a b")
        ],
        *[({"base_url": URL + end}, "first /v1") for end in ("/v1/", "/chat/completions")],
        ({"base_url": "http://me:secret@h:99999"}, "port"),
        ({"model": ""}, "model"),
        ({"api_key": "secret\r\nX-Admin: 1"}, "api_key"),
        ({"api_key": b"secret"}, "api_key"),
        ({"headers": {"X-A": "secret\nX-Admin: 1"}}, "line break"),
        ({"headers": {"X-A: secret\r\nX-B": "1"}}, "name"),
        ({"headers": {"Content-Length": "1"}}, "belongs to the client"),
        ({"ca": "ca.pem"}, "https"),
        ({"base_url": "https://h/v1", "ca": "missing.pem"}, "missing.pem"),
        ({"base_url": "https://h/v1", "client_cert": ("missing.pem", "key.pem", "secret")}, "missing.pem"),
        ({"timeout": 0}, "timeout"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"max_completion_tokens": 9}, "use max_tokens"),
        ({"stream": False}, "always streamed"),
        ({"temperature": float("nan")}, "temperature"),
        ({"think_tags": True}, "think_tags"),
        ({"transport": object()}, "AsyncBaseTransport"),
        ({"price": (1, 2)}, "Price"),
    ],
)
def test_a_bad_setting_is_refused_without_quoting_a_secret(arguments, words):
    with pytest.raises(UsageError, match=words) as caught:
        Endpoint(**{"base_url": URL, "model": "m"} | arguments)
    assert "secret" not in str(caught.value)


def test_an_endpoint_is_frozen_and_shows_no_credential():
    endpoint = Endpoint(
        "http://me:secret@[::1]:80/v1/?key=secret", "m", api_key="secret", headers={"X": "secret"}
    )
    assert (endpoint.url, endpoint.name, endpoint.timeout) == ("http://[::1]:80/v1", "m", 300)
    assert "secret" not in repr(endpoint) + repr(vars(endpoint))
    with pytest.raises(dataclasses.FrozenInstanceError):
        endpoint.model = "other"


def test_a_price_is_exact():
    assert Price(0.1, "0.2").cost(1_000_000, 1_000_000, 500) == Decimal("0.3")
    assert Price(3, 15, cached_input=0).cost(1000, 1, 400) == Decimal("0.001815")
    for bad in (-1, "nan", "cheap", None):
        with pytest.raises(UsageError, match="price"):
            Price(bad, 1)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["plain " * 7, '"', "\\", "\n", "\x00", "\x7f"])).map("".join))
def test_any_text_survives_encoding(text):
    assert json.loads(text_message("user", text)) == {"role": "user", "content": text}
    assert json.loads(tool_message(text, text)) == {"role": "tool", "tool_call_id": text, "content": text}


def test_a_lone_surrogate_is_replaced():
    [message] = encode_history([{"role": "user", "content": "a\ud800b"}])
    assert message == text_message("user", "a\ud800b")
    assert json.loads(message)["content"].replace("\ufffd", "") == "ab"


def calling(*ids, arguments="{}"):
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id, content="ok"):
    return {"role": "tool", "tool_call_id": id, "content": content}


USER = {"role": "user", "content": "Hi"}


def test_a_history_is_put_in_the_form_that_every_server_takes():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    history = [
        MappingProxyType({"content": parts, "name": "x", "role": "user"}),
        {"role": "developer", "content": "Be brief."},
        calling("1", "2", arguments={"é": 1}) | {"content": "", "reasoning_content": "hm"},
        result("2", parts),
        result("1", None),
        calling("1", arguments='{"cut'),
        result("1"),
        {"role": "assistant", "content": None, "tool_calls": []},
    ]
    assert [json.loads(message) for message in encode_history(history)] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a\nb"},
        calling("1", "2", arguments='{"é":1}'),
        result("2", "a\nb"),
        result("1", ""),
        calling("1"),
        result("1"),
        {"role": "assistant", "content": ""},
    ]


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ([USER, calling("a")], r'\[1\]: the tool call "a" has no result'),
        (
            [USER, calling("a", "b"), result("a"), USER, result("b")],
            r'\[1\]: the tool call "b" has no result',
        ),
        ([USER, result("a")], r"\[1\].*no open tool call"),
        ([calling("a"), result("a"), result("a")], r"\[2\].*no open tool call"),
        ([calling("a", "a")], r"\[0\]: two tool calls"),
        ([calling(None)], r"\[0\]: a tool call's id must be text"),
        ([USER, {"role": "robot"}], r'\[1\]: unknown role "robot"'),
        ([USER, {"content": "Hi"}], r"\[1\]: role must be text"),
        ([USER, "Hi"], r"\[1\]: expected a dict"),
        ([calling("a"), result("a", {"n": 1})], r"\[1\]: content must be text, not dict"),
        ([{"role": "user", "content": [object()]}], r"\[0\].*not JSON serializable"),
        (USER, "a list of messages"),
        (5, "a list of messages"),
    ],
)
def test_a_malformed_history_is_refused_by_position(history, words):
    with pytest.raises(UsageError, match=words):
        encode_history(history)
