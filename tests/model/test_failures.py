"""Whatever goes wrong is a typed error that says what to do."""

import itertools
import socket
import time
import traceback
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_http import CLOSE, DONE, HEAD, Heard, RawServer, answer, chunk, delta, document, event, parse, stream

from pyharness import errors

A = delta(content="A")
TOO_LONG = "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens"
TGI_TOO_LONG = "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096"
NO_PARSER = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
USAGE = event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}})

FAILURES = {
    "bare 401": (document(401, ""), errors.AuthenticationFailed, False, "api_key="),
    "string 401": (
        document(401, {"error": "Unauthorized"}),
        errors.AuthenticationFailed,
        False,
        "Unauthorized",
    ),
    "flat overflow": (
        document(400, {"object": "error", "message": TOO_LONG}),
        errors.ContextOverflow,
        False,
        "4096",
    ),
    "TGI overflow": (stream(event({"error": TGI_TOO_LONG})), errors.ContextOverflow, False, "larger window"),
    "no parser": (
        document(400, {"error": {"message": NO_PARSER}}),
        errors.ToolsUnsupported,
        False,
        "enable tool",
    ),
    "full queue": (document(429, {"error": "overloaded"}), errors.ServerUnavailable, True, "try again"),
    "proxy": (document(502, "<html>\nBad Gateway</html>"), errors.ServerUnavailable, True, "Bad Gateway"),
    "huge error": (document(500, "x" * 5_000_000), errors.ModelError, True, "500"),
    "bad request": (document(400, {"detail": "no"}), errors.ModelError, False, r"400 \(no\)"),
    "wrong path": (document(404, "404 page not found"), errors.ModelError, False, "/v1"),
    "error event": (stream(A, event({"error": {"message": "boom"}}), DONE), errors.ModelError, True, "boom"),
    "flat event": (
        stream(event({"object": "error", "message": "no", "code": 400})),
        errors.ModelError,
        False,
        "no",
    ),
    "error field": (stream(A, b'error: {"message":"boom"}\n\n', DONE), errors.ModelError, True, "boom"),
    "named event": (stream(A, b"event: error\ndata: boom\n\n", DONE), errors.ModelError, True, "boom"),
    "error as a 200": (document(200, {"error": "boom"}), errors.ModelError, True, "boom"),
    "error after the finish": (
        stream(A, delta("stop"), event({"error": "boom"})),
        errors.ModelError,
        True,
        "boom",
    ),
    "clean end, no finish": (stream(A), errors.StreamCut, True, "no finish reason"),
    "half an event": (stream(A, A[:20]), errors.StreamCut, True, "stopped early"),
    "cut": ([HEAD + chunk(A), CLOSE], errors.StreamCut, True, "connection closed"),
    "abort": (stream(A, delta("abort"), DONE), errors.StreamCut, True, "abort"),
    "length": (stream(A, delta("length"), DONE), errors.TruncatedReply, False, "max_tokens"),
    "repetition": (stream(A, delta("repetition"), DONE), errors.TruncatedReply, False, "repetition"),
    "unclosed tag": (answer("Write <think> first"), errors.TruncatedReply, False, "think_tags"),
    "blank": (answer(" ", "\n"), errors.EmptyReply, True, "neither text nor"),
    "only reasoning": (answer("<think>hm</think>"), errors.EmptyReply, True, "neither text nor"),
    "promised calls": (stream(delta("tool_calls"), DONE), errors.EmptyReply, True, "neither text nor"),
    "a web page": (document(200, "<html>Log in</html>"), errors.MalformedStream, False, "Log in"),
    "plain text": (document(200, "Ollama is running"), errors.MalformedStream, False, "Ollama is running"),
    "other JSON": (document(200, {"status": "ok"}), errors.MalformedStream, False, "not a chat completion"),
    "bad JSON": (stream(A, b"data: {nope\n\n"), errors.MalformedStream, False, "nope"),
    "bad UTF-8": (stream(A.replace(b"A", b"\xff")), errors.MalformedStream, False, "utf-8"),
    "wrong type": (stream(delta(content=5)), errors.MalformedStream, False, "expected a string"),
    "nameless call": (
        stream(delta(tool_calls=[{"id": "a"}]), DONE),
        errors.MalformedStream,
        False,
        "no name",
    ),
    "deep": (stream(b'data: {"x":%b}\n\n' % (b"[" * 10**5)), errors.MalformedStream, False, "128 levels"),
}


@pytest.mark.parametrize(("response", "kind", "retryable", "words"), FAILURES.values(), ids=FAILURES)
async def test_a_failure_has_its_type_and_says_why(ask, response, kind, retryable, words):
    with pytest.raises(errors.ModelError, match=words) as caught:
        await ask.given(response)
    assert (type(caught.value), caught.value.retryable) == (kind, retryable)
    assert len(str(caught.value)) < 800


ENDLESS = {
    "an event passes the limit of 4 MiB": lambda n: b"data: " + b"x" * 60_000,
    "the reply passes the limit of 8 MiB": lambda n: delta(content="x" * 60_000),
    "the response passes the limit of 256 MiB": lambda n: b": %b\n\n" % (b"x" * 1_000_000),
    "the reply passes the limit of 256 tool calls": lambda n: delta(tool_calls=[{"index": n, "id": "a"}]),
}


@pytest.mark.parametrize(("limit", "piece"), ENDLESS.items(), ids=ENDLESS)
async def test_an_endless_stream_ends_at_a_stated_limit(ask, limit, piece):
    with pytest.raises(errors.MalformedStream, match=limit):
        await ask.given(itertools.chain([HEAD], (chunk(piece(n)) for n in itertools.count())))


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 70_000, "64 KiB"),
        (b"\r\n" * 40_000 + b"x", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", "Content-Length"),
        (HEAD + b"zz\r\n", "chunk framing"),
        (HEAD + b"1\r\n:xx\r\n", "chunk framing"),
    ],
    ids=["other protocol", "endless header", "blank lines", "two lengths", "bad size", "overlong chunk"],
)
def test_broken_http_is_refused_without_waiting_for_more(response, words):
    kind, detail = parse([response])[1]
    assert kind == "malformed"
    assert words in detail


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=4)), min_size=1, max_size=4),
    st.integers(1, 99),
)
def test_damaged_bytes_give_a_reply_or_a_failure(edits, size):
    data = bytearray(
        stream(delta(content="<think>é</think>é"), delta(tool_calls=[{"function": {"name": "f"}}]), DONE)
    )
    for at, replacement in edits:
        data[at : at + 1] = replacement
    reply, failure, _ = parse(bytes(data[at : at + size]) for at in range(0, len(data), size))
    assert failure or reply.text or reply.calls


async def test_what_was_spent_before_a_failure_is_on_the_error(ask):
    heard = Heard()
    with pytest.raises(errors.TruncatedReply) as caught:
        await ask.given(stream(A, delta("length"), USAGE, DONE), listener=heard)
    reply = caught.value.reply
    assert (reply.text, reply.input_tokens, reply.output_tokens, heard.all("text")) == ("A", 9, 4, "A")
    with pytest.raises(errors.ServerUnavailable) as caught:
        await ask.given(document(503, ""))
    assert caught.value.reply is None


@pytest.mark.parametrize("header", ["2", "date", "soon", "-1", "inf"])
async def test_retry_after_is_seconds_or_a_date(ask, header):
    expected = {"2": 2, "date": pytest.approx(3600, abs=120)}.get(header)
    header = header.replace("date", formatdate(time.time() + 3600, usegmt=True))
    with pytest.raises(errors.ServerUnavailable) as caught:
        await ask.given(document(503, "", f"Retry-After: {header}\r\n"))
    assert (caught.value.status, caught.value.retry_after) == (503, expected)


async def test_a_server_that_is_down_is_named(ask):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        with pytest.raises(errors.ServerUnavailable, match=f"cannot reach {url}.*is running"):
            await ask(url)


async def test_an_unknown_model_is_answered_with_the_known_ones(ask):
    missing = document(404, {"error": {"message": "The model `smol` does not exist."}})
    with pytest.raises(errors.UnknownModel, match="no model 'smol': it has big, small"):
        await ask.given(missing, document(200, {"data": [{"id": "big"}, {"id": "small"}]}))
    with pytest.raises(errors.UnknownModel, match="check the name"):
        await ask.given(missing, document(200, "no list here"))


async def test_neither_a_redirect_nor_a_proxy_variable_leads_elsewhere(ask, monkeypatch):
    async with RawServer(answer("A")) as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        with pytest.raises(errors.ModelError, match="never followed"):
            await ask.given(document(307, "", f"Location: {elsewhere.url}/chat/completions\r\n"))
        assert elsewhere.opened == 0


async def test_an_error_holds_no_credential_and_no_control_character(ask):
    key, token, password, signature = "sk-" + "k" * 9, "t" * 9, "p" * 9, "s" * 9
    async with RawServer(document(401, {"error": f"\x1b[2J {key} {token} {password} {signature}"})) as server:
        url = server.url.replace("//", f"//me:{password}@") + f"?sig={signature}"
        with pytest.raises(errors.AuthenticationFailed) as caught:
            await ask(url, api_key=key, headers={"X-Token": token})
    shown = "".join(traceback.format_exception(caught.value))
    assert shown.count("[hidden]") == 4
    assert not any(secret in shown for secret in (key, token, password, signature, "\x1b"))
