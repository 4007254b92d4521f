import asyncio
import json

import httpx
import pytest
from raw_http import HI, Heard

from pyharness import errors
from pyharness.testing import Call, Cut, Fail, ScriptedEndpoint, Stall, Think

USER = {"role": "user", "content": "Hi"}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "ok"}


def calling(*ids, arguments="{}"):
    return {
        "role": "assistant",
        "tool_calls": [{"id": id, "function": {"arguments": arguments}} for id in ids],
    }


async def test_parts_are_played_in_order_and_requests_are_kept(ask):
    async with ScriptedEndpoint(
        [[Think("hm"), "A", "B", Call("f", {"x": 1}, id="a"), Call("g", "{bad")]]
    ) as server:
        server.add("C")
        first, second = await ask(server.url), await ask(server.url)
    assert (first.reasoning, first.text, first.estimated, second.text) == ("hm", "AB", False, "C")
    assert first.calls == [("a", "f", '{"x": 1}'), ("call00001", "g", "{bad")]
    assert [request["messages"] for request in server.requests] == [[USER]] * 2


async def test_usage_can_be_left_out_and_the_model_is_listed(client):
    with ScriptedEndpoint(["A"], usage=False, model="m", temperature=0) as server:
        assert (await client.complete(server.endpoint, HI)).estimated
        assert await client.models(server.endpoint) == ["m"]
    assert server.requests[0]["temperature"] == 0


async def test_it_can_fail_cut_and_run_out(ask):
    with ScriptedEndpoint([Fail(503, "busy", retry_after=0.5), ["A", Fail(500, "boom")], Cut()]) as server:
        failures = []
        for words in ("busy", "boom", "stopped early", "no reply left for request 4"):
            with pytest.raises(errors.ModelError, match=words) as caught:
                await ask(server.url)
            failures.append((caught.value.status, caught.value.retryable, caught.value.retry_after))
    assert failures == [(503, True, 0.5), (200, True, None), (200, True, None), (400, False, None)]


async def test_a_script_that_raises_says_so(ask):
    with (
        ScriptedEndpoint(lambda request: 1 / 0) as server,
        pytest.raises(errors.ModelError, match="ZeroDivision"),
    ):
        await ask(server.url)


@pytest.mark.parametrize("script", ["Hello", [{"content": "Hello"}]])
def test_a_script_of_the_wrong_shape_is_refused(script):
    with pytest.raises(errors.UsageError):
        ScriptedEndpoint(script)


async def test_a_stall_lasts_until_release_its_time_or_a_disconnect(ask):
    with ScriptedEndpoint([["A", Stall(), "B", Stall(0.001), "C"], Stall(), "D"]) as server:
        heard = Heard()
        task = asyncio.create_task(ask(server.url, listener=heard))
        await heard.began.wait()
        assert heard.all("text") == "A"
        server.release()
        assert (await task).text == "ABC"

        task = asyncio.create_task(ask(server.url))
        await server.wait_for_requests(2)
        task.cancel()
        await server.wait_for_disconnects(1)
        assert (await ask(server.url)).text == "D"
    assert server.disconnects == 1


async def test_a_schema_suppresses_tool_calls(client):
    with ScriptedEndpoint([[Call("f"), "{}"]]) as server:
        reply = await client.complete(server.endpoint, HI, response_format=b"{}")
    assert (reply.text, reply.calls) == ("{}", [])


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([USER, RESULT], "no open call"),
        ([USER, calling("a"), RESULT, RESULT], "no open call"),
        ([USER, calling("a"), USER, RESULT], "has no result"),
        ([USER, calling("a", "b"), RESULT], "b has no result"),
        ([USER, calling("a", "a"), RESULT, RESULT], "id of its own"),
        ([USER, calling("a", arguments="[]"), RESULT], "not a JSON object"),
        ([USER, calling("a", arguments=""), RESULT], "malformed"),
        ([USER, {"role": "system", "content": "x"}, USER], "role system"),
        ([USER, {"role": "assistant", "content": None}, USER], "no content"),
        ([USER, {"role": "assistant", "content": "x"}], "last message"),
        ([], "last message"),
    ],
)
def test_a_malformed_history_is_rejected_and_uses_no_reply(messages, words):
    with ScriptedEndpoint(["A"]) as server, httpx.Client(trust_env=False, verify=False) as http:
        refusal = http.post(f"{server.url}/chat/completions", json={"messages": messages})
        accepted = http.post(
            f"{server.url}/chat/completions", json={"messages": [USER, calling("a"), RESULT]}
        )
    assert refusal.status_code == 400
    assert words in json.loads(refusal.text)["error"]["message"]
    assert '"content": "A"' in accepted.text
