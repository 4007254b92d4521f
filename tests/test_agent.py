"""An agent end to end, over real HTTP and a real file."""

import asyncio
import contextvars
import functools
import logging
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from pyharness import (
    Agent,
    Context,
    Endpoint,
    Flush,
    Harness,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    errors,
    tool,
)
from pyharness.errors import UsageError
from pyharness.testing import Call, Cut, Fail, ScriptedEndpoint, Think


class Order(BaseModel):
    id: str
    total: Decimal


@tool(effect="read")
async def lookup(order_id: str) -> Order:
    """Fetch an order."""
    return Order(id=order_id, total=Decimal("19.90"))


def results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


async def test_a_run_streams_text_calls_a_tool_and_answers(harness, server):
    server.add([Think("hm"), "Let me look.", Call("lookup", {"order_id": "7"})], "It is 19.90.")
    run = harness.start(Agent("shop", server.endpoint, instructions="Be brief.", tools=[lookup]), "Order 7?")
    events = [event async for event in run]
    result = await run
    assert events == [
        Reasoning("hm"),
        Text("Let me look."),
        Flush(),
        ToolCall("lookup#0.0", "lookup", '{"order_id":"7"}'),
        ToolResult("lookup#0.0", "lookup", '{"id":"7","total":"19.90"}', ok=True),
        Text(" It is 19.90."),
    ]
    assert (result.status, result.output, result.error, result.pending) == (
        "completed",
        "It is 19.90.",
        None,
        [],
    )
    assert server.requests[1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        *result.messages[:-1],
    ]
    assert server.requests[0]["tools"][0]["function"]["description"] == "Fetch an order."
    assert result.usage.tokens > 0


async def test_when_a_run_returns_another_harness_can_read_it(harness, server, db):
    server.add("Hello.")
    result = await harness.run(Agent("a", server.endpoint), "Hi")
    async with Harness(db) as other:
        assert await other.store.read([result.run_id]) == [result.record]


async def test_functions_methods_partials_and_schemas_are_all_tools(harness, server):
    class Bank:
        @tool(effect="read")
        def balance(self, on: date) -> str:
            return f"{type(on).__name__} {self.currency}"

        currency = "EUR"

    def pay(account: str, amount: Decimal, ctx: Context) -> str:
        return f"{account} {amount!r} {ctx.deps}"

    schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tools = [
        Bank().balance,
        functools.partial(pay, "mine"),
        Tool.from_schema("twice", schema, lambda n: n * 2),
    ]
    calls = [Call("balance", {"on": "2026-01-31"}), Call("pay", '{"amount": 0.1000000000000000055}')]
    server.add([*calls, Call("twice", {"n": 2**70})], "Done.")
    await harness.run(Agent("a", server.endpoint, tools=tools), "Go", deps="D")
    assert results(server.requests[1]) == ["date EUR", "mine Decimal('0.1000000000000000055') D", str(2**71)]
    assert list(server.requests[0]["tools"][1]["function"]["parameters"]["properties"]) == ["amount"]


async def test_bad_arguments_and_unknown_tools_go_back_to_the_model(harness, server):
    server.add([Call("lookup", {"id": 1}), Call("lookup", '{"order_id": '), Call("look/up#\x1b")], "Sorry.")
    result = await harness.run(Agent("a", server.endpoint, tools=[lookup]), "Go")
    missing, broken, unknown = results(server.requests[1])
    assert "order_id" in missing
    assert "JSON" in broken
    assert "no tool called" in unknown and "lookup" in unknown
    assert result.output == "Sorry."
    assert result.messages[1:-1] == server.requests[1]["messages"][1:]


async def test_a_tool_error_is_told_and_an_unexpected_one_is_only_named(harness, server):
    def refuse() -> str:
        raise ToolError("out of stock")

    @tool(effect="read")
    def crash() -> str:
        raise ValueError("password=hunter2")

    server.add([Call("refuse"), Call("crash")], "Sorry.")
    result = await harness.run(Agent("a", server.endpoint, tools=[refuse, crash]), "Go")
    assert results(server.requests[1]) == ["Error: out of stock", "Error: crash raised ValueError"]
    assert result.pending == []
    assert b"hunter2" in result.record


async def test_reads_run_together_and_writes_in_order(harness, server):
    both, order = asyncio.Barrier(2), []

    @tool(effect="read", timeout=10)
    async def read(n: int) -> int:
        await both.wait()
        return n

    async def write(n: int) -> int:
        order.append(("begin", n))
        await asyncio.sleep(0.01 / n)
        order.append(("end", n))
        return n

    server.add(
        [Call(name, {"n": n}) for n, name in enumerate(["read", "write", "read", "write"], 1)], "Done."
    )
    await harness.run(Agent("a", server.endpoint, tools=[read, write]), "Go")
    assert order == [("begin", 2), ("end", 2), ("begin", 4), ("end", 4)]
    assert results(server.requests[1]) == ["1", "2", "3", "4"]


async def test_def_runs_in_a_thread_with_the_callers_context_variables(harness, server):
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")

    def where() -> list:
        return [threading.current_thread() is threading.main_thread(), tenant.get()]

    server.add(Call("where"), "Done.")
    await harness.run(Agent("a", server.endpoint, tools=[where]), "Go")
    assert results(server.requests[1]) == ['[false,"acme"]']


async def test_instructions_can_be_a_function_of_the_context_and_deps_are_not_stored(harness, server):
    server.add("Hello.")
    agent = Agent("a", server.endpoint, instructions=lambda ctx: f"Serve {ctx.deps['name']}.")
    result = await harness.run(agent, "Hi", deps={"name": "customer 5", "token": "s3cret"})
    assert server.requests[0]["messages"][0]["content"] == "Serve customer 5."
    assert b"s3cret" not in result.record


async def test_a_typed_output_with_tools_never_sends_both_at_once(harness, server):
    server.add(Call("lookup", {"order_id": "7"}), "It costs 19.90.", '{"id": "7", "total": 19.90}')
    run = harness.start(Agent("a", server.endpoint, tools=[lookup], output=Order), "Order 7?")
    assert [event async for event in run if isinstance(event, Text)] == []
    result = await run
    assert result.output == Order(id="7", total=Decimal("19.90"))
    sent = [("tools" in request, "response_format" in request) for request in server.requests]
    assert sent == [(True, False), (True, False), (False, True)]
    assert [message["role"] for message in result.messages] == ["user", "assistant", "tool", "assistant"]


@dataclass(frozen=True)
class Point:
    x: int


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [(Point, '```json\n{"x": 1}\n```', Point(1)), (list[int], "[1, 2]", [1, 2]), (bool, "true", True)],
)
async def test_an_output_can_be_any_type_and_comes_back_from_the_store(harness, server, kind, text, value):
    server.add(text)
    agent = Agent("a", server.endpoint, output=kind)
    first = await harness.run(agent, "Go")
    assert first.output == value == (await harness.resume(agent, first.run_id)).output


async def test_an_output_that_never_fits_is_a_failure(harness, server):
    server.add("no", '{"x": "no"}', "{}")
    result = await harness.run(Agent("a", server.endpoint, output=Point), "Go")
    assert result.status == "failed"
    with pytest.raises(errors.InvalidOutput, match="x"):
        _ = result.output


async def test_a_cut_stream_is_retried_only_before_its_text_is_delivered(harness, server):
    server.add([Think("hm"), Cut()], Fail(503), ["Your bal", Cut()], "never asked for")
    result = await harness.run(Agent("a", server.endpoint), "Go")
    assert (result.status, len(server.requests)) == ("failed", 3)
    with pytest.raises(errors.StreamCut, match=f"run {result.run_id}, step model#0"):
        _ = result.output


async def test_history_is_sent_and_the_new_messages_continue_it(harness, server):
    server.add(Call("lookup", {"order_id": "7"}), "One.", "Two.")
    agent, history = Agent("a", server.endpoint, instructions="Ours.", tools=[lookup]), []
    history.append({"role": "system", "content": "Theirs."})
    history += (await harness.run(agent, "First", history=history)).messages
    second = await harness.run(agent, "Second", history=history)
    assert server.requests[2]["messages"][1:] == [*history[1:], {"role": "user", "content": "Second"}]
    assert server.requests[2]["messages"][0]["content"].split() == ["Ours.", "Theirs."]
    assert [message["content"] for message in second.messages] == ["Second", "Two."]


def test_the_blocking_call_keeps_a_session_across_a_restart(server, db):
    server.add("Noted.", "Blue.")
    agent = Agent("a", server.endpoint)
    for question in ("I like blue.", "What do I like?"):
        with Harness(db) as harness:
            result = harness.run_sync(agent, question, session="s")
    assert result.output == "Blue."
    sent = [message["content"] for message in server.requests[1]["messages"]]
    assert sent == ["I like blue.", "Noted.", "What do I like?"]


async def test_a_run_id_used_again_attaches_or_raises(harness, server):
    server.add("Once.")
    agent = Agent("a", server.endpoint)
    together = await asyncio.gather(*(harness.run(agent, "Go", run_id="r/1") for _ in range(2)))
    later = await harness.run(agent, "Go", run_id="r/1")
    assert [(result.run_id, result.output) for result in (*together, later)] == [("r/1", "Once.")] * 3
    assert len(server.requests) == 1
    with pytest.raises(errors.UsageError, match="another input"):
        await harness.run(agent, "Stop", run_id="r/1")


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "x" * (17 << 20), "the limit is"),
        (object, "cannot be stored"),
        (circular, "cannot be stored"),
        (lambda: "\ud800", "cannot be stored"),
        (lambda: functools.reduce(lambda inner, _: [inner], range(5000), []), "cannot be stored"),
    ],
    ids=["huge", "object", "circular", "surrogate", "deep"],
)
async def test_a_result_that_cannot_be_stored_is_an_error_and_its_write_is_not_repeated(
    harness, server, make, cause
):
    writes = []

    def write():
        writes.append(1)
        return make()

    server.add([Call("read"), Call("write")], Call("write"), "Sorry.")
    agent = Agent("a", server.endpoint, tools=[tool(make, name="read", effect="read"), write])
    result = await harness.run(agent, "Go")
    assert all(cause in told for told in results(server.requests[1]))
    assert (result.output, writes, [each.name for each in result.pending]) == ("Sorry.", [1], ["write"])
    assert len(result.record) < 10_000


@pytest.mark.sqlite
async def test_the_api_key_reaches_no_journal_log_or_repr(harness, db, caplog):
    caplog.set_level(logging.DEBUG)
    with ScriptedEndpoint(["Hello.", Fail(401, "bad key sk-abc123")]) as server:
        endpoint = Endpoint(server.url, "scripted", api_key="sk-abc123")
        agent = Agent("a", endpoint)
        ran = [await harness.run(agent, "Hi") for _ in range(2)]
    assert isinstance(ran[1].error, errors.AuthenticationFailed)
    stored = b"".join(file.read_bytes() for file in db.parent.iterdir() if file.is_file())
    assert b"Hello." in stored and b"sk-abc123" not in stored
    assert "sk-abc123" not in f"{endpoint!r} {vars(agent)} {ran} {ran[1].error} {caplog.text}"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: Agent("a", "qwen3"), "Endpoint"),
        (lambda model: Agent("a/b", model), "cannot be a name"),
        (lambda model: Agent("a", model, tools=[lookup, lookup]), "two tools"),
        (lambda model: Agent("a", model, tools=[lambda: 1]), "name="),
        (lambda model: Agent("a", model, tools=["lookup"]), "not a function"),
        (lambda model: tool(effect="reed")(lookup), "idempotent"),
        (lambda model: tool(aproval=True)(lookup), "aproval"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(server, build, message):
    with pytest.raises(errors.UsageError, match=message):
        build(server.endpoint)


async def test_an_input_of_the_wrong_type_is_refused_before_anything_is_stored(harness, server):
    with pytest.raises(errors.UsageError, match="cannot take this input"):
        await harness.run(Agent("a", server.endpoint), [{"role": "user", "content": "Hi"}])
    assert await harness.store.runs() == []


async def test_a_long_history_is_sent_the_same_in_every_request_of_a_run(harness, server):
    roles = ["user", "user", "assistant"] * 20 + ["user"]
    history = [{"role": role, "content": f"m{number}"} for number, role in enumerate(roles)]
    server.add(Call("lookup", {"order_id": "7"}), Call("lookup", {"order_id": "8"}), "Done.")
    await harness.run(Agent("a", server.endpoint, tools=[lookup]), "Go", history=history)
    first, second, third = (request["messages"] for request in server.requests)
    assert (len(first), first[-1]["content"].split()) == (41, ["m60", "Go"])
    assert first == second[:-2] == third[:-4]


async def test_erasing_a_users_session_leaves_another_users_and_starts_afresh(server, db):
    server.add("One.", "Two.", "Three.", "Four.")
    agent = Agent("a", server.endpoint)
    async with Harness(db, app="shop") as harness:
        for user in ("u1", "u2"):
            await harness.run(agent, f"I am {user}", session="s", user=user)
        assert await harness.erase(session="s", user="u1") == 1
        for user in ("u1", "u2"):
            await harness.run(agent, "Who am I?", session="s", user=user)
    assert [len(request["messages"]) for request in server.requests[2:]] == [1, 3]
    assert b"I am u1" not in db.read_bytes()


@pytest.mark.parametrize("option", ["tools", "input_guards", "output_guards", "handoffs"])
def test_one_item_in_place_of_a_list_is_refused_by_name(server, option):
    item = Agent("other", server.endpoint) if option == "handoffs" else lambda text: text
    with pytest.raises(UsageError, match=f"{option}= takes a list"):
        Agent("support", server.endpoint, **{option: item})


async def test_a_result_in_place_of_its_id_is_refused(server, harness):
    server.add("Hello")
    agent = Agent("support", server.endpoint)
    result = await harness.run(agent, "Hi")
    for call in (harness.resume(agent, result), harness.heard(result, "Hel"), harness.pending(result)):
        with pytest.raises(UsageError, match=r"result\.run_id"):
            await call
