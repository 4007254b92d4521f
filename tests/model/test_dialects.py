"""The ways in which servers differ, beyond those in the captures."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_http import CLOSE, DONE, HI, Heard, RawServer, answer, delta, document, event, parse, stream

from pyharness import errors
from pyharness._core import text_message
from pyharness.model import Endpoint, Reply


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def usage(input, output, **fields):
    return event({"choices": [], "usage": {"prompt_tokens": input, "completion_tokens": output}, **fields})


F, G = ("f", '{"x":1}'), ("g", '{"y":2}')
CALL_DIALECTS = {
    "no index": ([call("f", '{"x"', id="a"), call(None, ":1}"), call(*G, id="b")], [F, G]),
    "no index and no id": ([call(*F), call(*F), call(*G)], [F, F, G]),
    "no index, interleaved": ([call("f", id="a"), call(*G, id="b"), call(None, F[1], id="a")], [F, G]),
    "always index 0": ([call(*F, index=0, id="a"), call(*F, index=0, id="b")], [F, F]),
    "always index 0, no id": ([call(*F, index=0), call(*G, index=0)], [F, G]),
    "one id for all": ([call(*F, index=0, id="0"), call(*G, index=1, id="0")], [F, G]),
    "id on every delta": ([call("f", '{"x"', index=0, id="0"), call(None, ":1}", index=0, id="0")], [F]),
    "name on every delta": ([call("f", '{"x"', index=0), call("f", ":1}", index=0)], [F]),
    "name in pieces": ([call("lo", index=0), call("ok", "{}", index=0)], [("look", "{}")]),
    "empty for absent": ([call("f", "", index=0, id="a"), call("", F[1], index=0, id="")], [F]),
    "interleaved": ([call("f", index=0), call(*G, index=1), call(None, F[1], index=0)], [F, G]),
    "arguments as an object": ([call("f", {"x": 1.10}, index=0)], [("f", '{"x": 1.1}')]),
    "one object for a list": ([delta(tool_calls={"function": {"name": "f", "arguments": F[1]}})], [F]),
    "no arguments": ([call("f", index=0, id="a")], [("f", "{}")]),
}


@pytest.mark.parametrize(("events", "expected"), CALL_DIALECTS.values(), ids=CALL_DIALECTS)
async def test_tool_calls_are_assembled_with_distinct_ids(ask, events, expected):
    heard = Heard()
    reply = await ask.given(stream(*events, delta("stop"), DONE), listener=heard)
    assert [call[1:] for call in reply.calls] == expected
    assert len({id for id, _, _ in reply.calls} - {""}) == len(expected)
    assert heard.events == [("calls", "begin")]
    assert json.loads(reply.message)["content"] is None


async def test_ids_can_be_replaced_by_nine_letters_and_digits(ask):
    reply = await ask.given(stream(call(*F, id="call_" + "x" * 30), DONE), new_call_ids=True)
    assert re.fullmatch("[A-Za-z0-9]{9}", reply.calls[0][0])


@pytest.mark.parametrize("arguments", ['{"x":', "[1]", "{}{}", '{"x":"\\ud800"}', '{"x":' + "[" * 9999])
async def test_bad_arguments_reach_the_caller_and_the_journal_but_not_the_history(ask, arguments):
    reply = await ask.given(stream(call("f", arguments, id="a"), delta("tool_calls"), DONE))
    assert reply.calls == [("a", "f", arguments)]
    assert json.loads(reply.message)["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
    assert Reply.decode(reply.encode()) == reply


async def test_the_stored_form_of_a_reply_is_one_line_that_may_gain_keys(ask):
    reply = await ask.given(stream(delta(reasoning="Hm"), delta("stop", content="a\nb"), usage(7, 2), DONE))
    assert reply.encode() == (
        b'{"message":{"role":"assistant","content":"a\\nb"},"usage":{"input":7,"output":2},'
        b'"first_token_us":%d,"reasoning":"Hm"}' % reply.first_token_us
    )
    assert Reply.decode(reply.encode()[:-1] + b',"cost":"1"}') == reply
    with pytest.raises(ValueError, match="not a model's reply"):
        Reply.decode(b'{"message":1}')


BODY = delta(content="a\u2028") + delta("stop", content="b") + DONE
FRAMINGS = {
    "CRLF": stream(BODY.replace(b"\n", b"\r\n")),
    "CR": stream(BODY.replace(b"\n", b"\r")),
    "BOM": stream(b"\xef\xbb\xbf" + BODY),
    "comments and other fields": stream(b":\n\n: keep-alive\n\nid: 1\nretry: 5\nevent: message\n" + BODY),
    "no space after the colon": stream(BODY.replace(b"data: ", b"data:")),
    "data on several lines": stream(BODY.replace(b'"delta"', b'\ndata: "delta"')),
    "no last blank line": stream(BODY[:-2]),
    "no [DONE]": stream(BODY.removesuffix(DONE)),
    "no finish reason": stream(BODY.replace(b'"stop"', b'""')),
    "rubbish after [DONE]": stream(BODY, b"data: }\n\nerror: x\n\n"),
    "interim response": b"HTTP/1.1 103 Early Hints\r\n\r\n" + stream(BODY),
    "trailers": stream(BODY)[:-5] + b"0;x=y\r\nExpires: 0\r\n\r\n",
    "a length": document(200, BODY.decode()),
    "ended by the close": b"HTTP/1.0 200 OK\r\n\r\n" + BODY.removesuffix(DONE),
}


@pytest.mark.parametrize("response", FRAMINGS.values(), ids=FRAMINGS)
async def test_every_framing_gives_the_same_text(ask, response):
    assert (await ask.given([response, CLOSE])).text == "a\u2028b"
    for at in range(len(response)):
        reply, failure, _ = parse([response[:at], response[at:]])
        assert (reply.text, failure) == ("a\u2028b", None)


async def test_running_totals_are_not_added_up(ask):
    reply = await ask.given(stream(delta(content="a"), usage(9, 1), delta("stop"), usage(9, 2), DONE))
    assert (reply.input_tokens, reply.output_tokens, reply.estimated) == (9, 2, False)


async def test_missing_usage_is_estimated_from_sizes(ask):
    reply = await ask.given(answer("word " * 80), messages=[text_message("user", "word " * 800)])
    assert reply.estimated
    assert reply.output_tokens == 100
    assert 1000 < reply.input_tokens < 1100


async def test_reasoning_sent_under_both_names_counts_once(ask):
    reply = await ask.given(
        stream(delta(reasoning="Hm", reasoning_content="Hm"), delta(content="\n\nA"), DONE)
    )
    assert (reply.reasoning, reply.text) == ("Hm", "A")


@pytest.mark.parametrize(
    ("content", "think_tags", "text", "reasoning"),
    [
        ("\n<think>why</think>\n\nSo.", "paired", "So.", "why"),
        ("A <think>1 < 2</think>B<think>, 3</think>", "paired", "A B", "1 < 2, 3"),
        ("1 <2 <thin <<thinker> é</b> <", "paired", "1 <2 <thin <<thinker> é</b> <", ""),
        ("  indented", "paired", "  indented", ""),
        ("why</think>\nSo.", "open", "So.", "why"),
        ("<think>why</think>So.", "open", "So.", "why"),
        ("<think>x</think>", "off", "<think>x</think>", ""),
    ],
)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data())
def test_text_never_holds_reasoning_however_the_deltas_fall(content, think_tags, text, reasoning, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(content)))))
    response = answer(*(content[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)))
    reply, failure, heard = parse(response.splitlines(keepends=True), think_tags=think_tags)
    assert (failure, reply.text, reply.reasoning) == (None, text, reasoning)
    assert (heard.all("text"), heard.all("reasoning")) == (text, reasoning)


async def test_reasoning_whose_opening_tag_was_in_the_prompt_stays_out_of_the_message(ask):
    reply = await ask.given(answer("why", "</th", "ink>\n", "So."))
    assert (reply.reasoning, json.loads(reply.message)["content"]) == ("why", "So.")


async def test_open_tags_give_way_to_a_server_that_parses_reasoning_itself(ask):
    reply = await ask.given(stream(delta(reasoning="why"), delta(content="So."), DONE), think_tags="open")
    assert (reply.reasoning, reply.text) == ("why", "So.")


@pytest.mark.parametrize("think_tags", ["paired", "open"])
@pytest.mark.parametrize("before", ["", "<think>why</think>\n", "why</think>"])
async def test_a_tag_inside_a_typed_answer_is_data(client, think_tags, before):
    text = '{"tags": "</think> and <think>"}'
    async with RawServer(answer(before + text)) as server:
        endpoint = Endpoint(server.url, "m", think_tags=think_tags)
        assert (await client.complete(endpoint, HI, response_format=b"{}")).text == text


def test_deltas_of_one_read_are_joined():
    response = stream(
        delta(reasoning="a"), delta(reasoning="b"), delta(content="c"), delta(content="d"), call(*F)
    )
    assert parse([response])[2].events == [("reasoning", "ab"), ("text", "cd"), ("calls", "begin")]


async def test_a_prompt_that_ollama_cut_is_an_overflow_and_one_that_fits_is_not(ask):
    messages = [text_message("user", "word " * 1000 + " " * 5000)]
    ending = delta("stop", content="A")
    with pytest.raises(errors.ContextOverflow, match="512 tokens"):
        await ask.given(stream(ending, usage(512, 1, system_fingerprint="fp_ollama")), messages=messages)
    reply = await ask.given(stream(ending, usage(1030, 1, system_fingerprint="fp_ollama")), messages=messages)
    assert reply.text == "A"
