"""Traces, metrics and logs, as a collector, a scrape and a log handler get them."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from pyharness import END, Agent, Breaker, Context, Endpoint, Graph, Harness, Pipeline, Price, ToolError, tool
from pyharness.errors import UsageError
from pyharness.journal import open_store
from pyharness.observe import Metrics, Tracer
from pyharness.testing import Call, Fail, Stall
from tests.collector import Collector, total

STEPS = "pyharness_step_duration_seconds_count"
RUNS = "pyharness_run_duration_seconds_count"


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@tool(effect="read")
async def lookup(order: str) -> dict:
    if order.startswith("missing"):
        raise ToolError(f"there is no order {order}")
    return {"order": order, "items": [1, 2.5, None, True]}


@tool(approval=True)
async def refund(order: str) -> str:
    return "refunded"


@tool(effect="read")
async def echo(value: object) -> object:
    return value


def python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    assert done.returncode == 0, done.stderr
    return done


async def test_a_run_is_a_trace_in_the_genai_conventions(server, db, collector):
    server.add(Call("lookup", {"order": "1"}, id="call-a"), "Shipped.")
    agent = Agent("desk", Endpoint(server.url, "qwen3", price=Price(2, 8)), tools=[lookup])
    tracer = Tracer(collector.url, service="shop", headers={"x-mlflow-experiment-id": "7"})
    async with Harness(db, observers=[tracer]) as harness:
        result = await harness.run(agent, "Where is it?")

    root = "invoke_agent desk"
    assert collector.tree() == [root, *[f"{root} > chat qwen3"] * 2, f"{root} > execute_tool lookup"]
    path, headers, body = collector.requests[0]
    assert (path, headers["x-mlflow-experiment-id"]) == ("/v1/traces", "7")
    assert b'"service.name","value":{"stringValue":"shop"}' in body
    assert {(span["traceId"], span["pyharness.run.id"]) for span in collector.spans} == {(result.run_id,) * 2}
    chats, [call], [run] = map(collector.named, ["chat qwen3", "execute_tool lookup", root])
    assert sum(chat["gen_ai.usage.input_tokens"] for chat in chats) == result.usage.input_tokens
    assert sum(chat["pyharness.cost"] for chat in chats) == pytest.approx(float(result.usage.cost))
    assert (chats[0]["kind"], chats[0]["gen_ai.provider.name"]) == (3, "openai")
    assert (call["gen_ai.agent.name"], call["gen_ai.tool.call.id"]) == ("desk", "call-a")
    times = [
        int(span[f"{end}TimeUnixNano"]) for span in (chats[0], call, chats[1]) for end in ("start", "end")
    ]
    times = [int(run["startTimeUnixNano"]), *times, int(run["endTimeUnixNano"])]
    assert times == sorted(times)
    assert tracer.dropped == 0


async def test_a_resume_reports_no_step_again_and_leaves_no_orphan(server, db, collector):
    server.add(
        Call("billing", {"input": "refund 1"}),
        [Call("lookup", {"order": "1"}), Call("refund", {"order": "1"})],
        "Refunded.",
        "Done.",
    )
    agent = Agent("desk", server.endpoint, tools=[Agent("billing", server.endpoint, tools=[lookup, refund])])
    metrics = Metrics()
    async with Harness(db, observers=[Tracer(collector.url), metrics]) as harness:
        result = await harness.run(agent, "Refund it", run_id="r")
    async with Harness(db, observers=[Tracer(collector.url), metrics]) as harness:
        assert total(await metrics.render(), "pyharness_pending_decisions", kind="approval") == 1
        await harness.decide("r", result.pending[0].id, "approve", by="supervisor")
        await harness.resume(agent, "r")
        await harness.run(agent, "Refund it", run_id="r")
        page = await metrics.render()

    inner = "invoke_agent desk > execute_tool billing > invoke_agent billing"
    assert [path for path in collector.tree() if path.endswith(("lookup", "refund"))] == [
        f"{inner} > execute_tool lookup",
        f"{inner} > execute_tool refund",
    ]
    assert len(collector.named("chat scripted")) == len(server.requests) == total(page, STEPS, kind="model")
    roots = collector.named("invoke_agent desk")
    assert [root["pyharness.run.status"] for root in roots] == ["waiting_input", "completed"]
    assert roots[0]["traceId"] != roots[1]["traceId"]
    assert total(page, "gen_ai_execute_tool_duration_seconds_count") == 3
    assert total(page, "gen_ai_invoke_agent_duration_seconds_count", gen_ai_agent_name="billing") == 1
    assert total(page, "pyharness_pending_decisions") == 0
    assert [total(page, "pyharness_decisions_total", decision=each) for each in ("asked", "approve")] == [
        1,
        1,
    ]


async def test_flows_nest_and_a_fork_reports_only_what_it_runs(db, collector):
    @dataclass(frozen=True)
    class State:
        n: int = 0

    pipeline = Pipeline("prepare", effect="read")
    pipeline.add("echo", echo)

    async def first(state: State, ctx: Context) -> State:
        await asyncio.sleep(0.02)
        return State((await ctx.call(pipeline, 1))["echo"])

    async def last(state: State) -> State:
        return State(state.n + 1)

    graph = Graph("flow", State, start="first", effect="read")
    graph.add("first", first, to=["last"])
    graph.add("last", last, to=[END])
    async with Harness(db, observers=[Tracer(collector.url)]) as harness:
        result = await harness.run(graph, State())
        assert (await harness.fork(graph, result.run_id, result.steps[-1].path)).output == State(2)

    root = "invoke_workflow flow"
    inner = f"{root} > node first > invoke_workflow prepare"
    once = [f"{root} > node first", inner, f"{inner} > stage echo"]
    assert collector.tree() == [root, root, *once, *[f"{root} > node last"] * 2]
    [node] = collector.named("node first")
    assert int(node["endTimeUnixNano"]) - int(node["startTimeUnixNano"]) > 19e6
    assert collector.named(root)[0]["gen_ai.agent.name"] == "flow"


async def test_a_write_that_outlasts_its_run_or_its_timeout_is_reported_once(server, db, collector):
    began, go = asyncio.Event(), asyncio.Event()

    async def book() -> str:
        began.set()
        await go.wait()
        return "booked"

    tools = [book, tool(book, name="hurry", timeout=0.5)]
    agent = Agent("desk", server.endpoint, tools=tools)
    async with Harness(db, observers=[Tracer(collector.url)]) as harness:
        server.add(Call("book"))
        run = harness.start(agent, "Book it")
        await began.wait()
        run.cancel()
        await run
        server.add(Call("hurry"), [Stall(), "Perhaps."])
        run = harness.start(agent, "Hurry")
        await server.wait_for_requests(3)
        go.set()
        while await harness.pending():
            await asyncio.sleep(0.005)
        server.release()
        await run

    assert "invoke_agent desk > execute_tool book" in collector.tree()
    [booked], [hurried] = collector.named("execute_tool book"), collector.named("execute_tool hurry")
    assert ("status" in booked, hurried["error.type"]) == (False, "unknown")
    cancelled = collector.named("invoke_agent desk")[0]
    assert (cancelled["error.type"], "status" in cancelled) == ("cancelled", False)


async def test_nothing_that_anyone_said_leaves_unless_content_is_asked_for(server, db, caplog):
    caplog.set_level(logging.DEBUG)
    calls = [
        Call("lookup", {"order": "SECRET-1"}),
        Call("lookup", {"order": "missing-SECRET"}),
        Call("SECRET"),
    ]
    server.add(calls, 'SECRET "é"\n', Fail(400, "SECRET"))
    model = Endpoint(server.url, "m", api_key="SECRET-key")
    agent = Agent("desk", model, instructions="SECRET", tools=[lookup])

    def watch(error):
        raise ValueError(error.message)

    with Collector() as plain, Collector() as full:
        plain.answers.append((503, {"retry-after": "0"}, b"SECRET"))
        url = plain.url.replace("//", "//me:SECRET@") + "/v1/traces?key=SECRET"
        observers = [Tracer(url), Tracer(full.url, content=True), metrics := Metrics()]
        async with Harness(db, observers=observers, watch_errors=watch) as harness:
            await harness.run(agent, "SECRET?", session="SECRET", run_id="SECRET")
            await harness.run(agent, "SECRET!", session="SECRET")
            await asyncio.to_thread(plain.arrived.acquire)
            page = await metrics.render()

    assert plain.tree() == full.tree()
    assert "tool at step lookup#0.1" in caplog.text
    assert "SECRET" not in b"".join(plain.accepted).decode() + page + caplog.text
    assert b"SECRET-key" not in b"".join(full.accepted)
    calls = {span["gen_ai.tool.call.arguments"]["order"]: span for span in full.named("execute_tool lookup")}
    assert calls["SECRET-1"]["gen_ai.tool.call.result"] == {
        "order": "SECRET-1",
        "items": [1, 2.5, None, True],
    }
    assert calls["missing-SECRET"]["status"] == {"code": 2, "message": "there is no order missing-SECRET"}
    run = full.named("invoke_agent desk")[0]
    assert run["gen_ai.conversation.id"] == "SECRET"
    assert run["gen_ai.input.messages"] == [
        {"role": "user", "parts": [{"type": "text", "content": "SECRET?"}]}
    ]
    assert run["gen_ai.output.messages"][0]["parts"] == [{"type": "text", "content": 'SECRET "é"\n'}]
    assert full.named("chat m")[0]["gen_ai.output.messages"][0]["parts"][0]["arguments"] == {
        "order": "SECRET-1"
    }


async def test_long_or_deep_content_stays_a_small_valid_span(collector):
    deep = []
    for _ in range(60):
        deep = [deep]
    async with Harness(":memory:", observers=[Tracer(collector.url, content=True)]) as harness:
        for value in "xé" * 500_000, deep, 2**63:
            await harness.run(echo, value)
    long, nested, large = (span["pyharness.output"] for span in collector.spans if "parentSpanId" in span)
    assert long.startswith("xéxé") and len(long.encode()) <= 32 << 10
    assert json.dumps(nested).replace('"', "") == json.dumps(deep)
    assert large == str(2**63)


async def test_metrics_count_tokens_cost_loops_breakers_and_flushes(server, db):
    @tool(effect="read", on_error="escalate")
    async def broken() -> str:
        raise OSError

    model = Endpoint(server.url, "m", name='a "b"\\\n', price=Price(2, 8))
    agent, metrics = Agent("desk", model, tools=[lookup, broken]), Metrics()
    async with Harness(db, observers=[metrics], breaker=Breaker(failures=1)) as harness:
        server.add(Call("broken"), Call("broken"), *[Call("lookup", {"order": "1"})] * 9)
        result = await harness.run(agent, "Go")
        page = await metrics.render()

    calls, inference = len(server.requests), "gen_ai_client_inference"
    assert total(page, RUNS, status="terminated", error_type="loop") == 1
    assert [total(page, "pyharness_loops_total", action=each) for each in ("warned", "stopped")] == [1, 1]
    assert total(page, "pyharness_open_breakers") == total(page, STEPS, error_type="breaker_open") == 1
    assert total(page, f"{inference}_duration_seconds_count", gen_ai_request_model=r"a \"b\"\\\n") == calls
    assert total(page, f"{inference}_time_to_first_chunk_seconds_bucket", le="+Inf") == calls
    assert total(page, f"{inference}_usage_input_tokens_total") == result.usage.input_tokens
    assert total(page, f"{inference}_usage_output_tokens_total") == result.usage.output_tokens
    assert total(page, "pyharness_cost_total") == pytest.approx(float(result.usage.cost))
    assert total(page, "pyharness_flush_duration_seconds_sum") > 0


async def test_names_made_at_run_time_cannot_grow_the_page_without_bound():
    async def many(ctx: Context) -> None:
        for number in range(5):
            await ctx.call(tool(echo, name=f"echo{next(numbers)}"), number)

    metrics, numbers = Metrics(), iter(range(1500))
    async with Harness(":memory:", observers=[metrics]) as harness:
        for _ in range(300):
            await harness.run(many)
        page = await metrics.render()
    assert (page.count(f"\n{STEPS}"), total(page, STEPS)) == (1001, 1800)


async def test_events_too_large_to_observe_are_counted_and_spoil_no_other_run():
    metrics = Metrics()
    async with Harness(":memory:", observers=[metrics]) as harness:
        run = harness.start(echo, "x")
        await run
        journal = await harness.store.claim(run.run_id)
        journal.append("heard", "run", "", b'{"text":"%b"}' % (b"x" * (33 << 20)))
        await harness.store.flush(journal, release=True)
        await harness.run(lookup, "1")
        page = await metrics.render()
    assert total(page, "pyharness_unobserved_segments_total") == 1
    assert total(page, RUNS, name="lookup") == total(page, STEPS, name="lookup") == 1


async def test_a_scrape_still_answers_when_the_store_does_not(db):
    store, metrics = open_store(db), Metrics()
    async with Harness(store, observers=[metrics]) as harness:
        await harness.run(echo, 1)
        await store.close()
        page = await metrics.render()
    assert total(page, RUNS) == 1 and "pending_decisions" not in page


async def test_a_busy_collector_gets_the_same_spans_again(collector):
    collector.answers.append((429, {"retry-after": "0"}, b""))
    tracer = Tracer(collector.url)
    async with Harness(":memory:", observers=[tracer]) as harness:
        await harness.run(echo, 1)
        for _ in range(2):
            await asyncio.to_thread(collector.arrived.acquire)
    assert (collector.requests[0][2], tracer.dropped) == (collector.accepted[0], 0)


@pytest.mark.parametrize(
    ("status", "body", "dropped"),
    [(400, b"", 2), (307, b"", 2), (200, b'{"partialSuccess":{"rejectedSpans":"1"}}', 1), (200, b"\xff", 0)],
)
async def test_refusals_are_counted_and_no_redirect_or_proxy_is_used(
    collector, monkeypatch, status, body, dropped
):
    with Collector() as elsewhere:
        for name in "HTTP_PROXY", "http_proxy", "ALL_PROXY", "OTEL_EXPORTER_OTLP_ENDPOINT":
            monkeypatch.setenv(name, elsewhere.url)
        for name in "NO_PROXY", "no_proxy":
            monkeypatch.delenv(name, raising=False)
        collector.answers.append((status, {"location": elsewhere.url}, body))
        tracer = Tracer(collector.url)
        async with Harness(":memory:", observers=[tracer]) as harness:
            await harness.run(echo, 1)
    assert (len(collector.requests), elsewhere.requests, tracer.dropped) == (1, [], dropped)


async def test_a_dead_collector_costs_a_count_and_one_warning(caplog):
    threads = set(threading.enumerate())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        tracer = Tracer(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        async with Harness(":memory:", observers=[tracer]) as harness:
            assert [(await harness.run(echo, number)).output for number in range(2000)] == [*range(2000)]
    assert (tracer.dropped, len(caplog.messages)) == (4000, 1)
    assert [thread for thread in set(threading.enumerate()) - threads if "observe" in thread.name] == []


def test_a_stalled_collector_keeps_nothing_alive_and_memory_flat(db, collector):
    collector.open.clear()
    script = """
        import asyncio, gc, json, sys, weakref
        from benchmarks.measure import memory
        from pyharness import Agent, Harness
        from pyharness.observe import Metrics, Tracer
        from pyharness.testing import ScriptedEndpoint

        class Deps: ...

        async def main(server):
            tracer, metrics = Tracer(sys.argv[2], queue_bytes=1 << 20), Metrics()
            alive, sizes = weakref.WeakSet(), []

            async def call(number):
                agent, deps = Agent("desk", server.endpoint), Deps()
                alive.update([agent, deps])
                (await harness.run(agent, "Hello", session=f"call-{number}", deps=deps)).output

            harness = Harness(sys.argv[1], observers=[tracer, metrics])
            for wave in range(200):
                await asyncio.gather(*map(call, range(wave * 50, wave * 50 + 50)))
                server.requests.clear()
                if wave in (99, 199):
                    page = await metrics.render()
                    await asyncio.sleep(0)
                    gc.collect()
                    sizes.append(memory())
            left = len(alive)
            await harness.aclose(timeout=0.05)
            print(json.dumps([left, sizes, page, tracer.dropped]))

        with ScriptedEndpoint(lambda request: "Hi.") as server:
            asyncio.run(main(server))
    """
    done = python(script, db, collector.url)
    alive, (half, whole), page, dropped = json.loads(done.stdout)
    assert (alive, done.stderr) == (0, "")
    assert whole < half * 1.05
    assert total(page, RUNS, status="completed") == 10_000
    assert 15_000 < total(page, "pyharness_dropped_spans_total") < dropped
    # The batch that the collector holds may be sent again, or given up on.
    assert 20_000 - dropped in (0, len({span["spanId"] for span in collector.spans}))


def test_the_child_of_a_fork_reports_its_own_runs_and_not_its_parents(db, collector):
    script = """
        import os, re, sys
        from pyharness import Harness, tool
        from pyharness.observe import Metrics, Tracer

        def count(name):
            harness.run_sync(tool(lambda: 1, name=name, effect="read"))
            page = harness.wait(metrics.render())
            print(*re.findall(r'run_duration_seconds_count.*name="(.*?)"', page), flush=True)

        metrics = Metrics()
        with Harness(sys.argv[1], observers=[Tracer(sys.argv[2]), metrics]) as harness:
            count("before")
            if os.fork() == 0:
                count("child")
            else:
                os.wait()
                count("parent")
    """
    assert python(script, db, collector.url).stdout.splitlines() == ["before", "child", "before parent"]
    assert [path for path in collector.tree() if ">" not in path] == [
        f"function {name}" for name in ("before", "child", "parent")
    ]


def test_with_no_observer_nothing_is_loaded_and_with_no_handler_nothing_is_printed():
    script = """
        import sys
        from pyharness import Harness

        with Harness(":memory:", watch_errors=lambda error: 1 / 0) as harness:
            print(harness.run_sync(lambda: 1 / 0).status, "pyharness.observe" in sys.modules)
    """
    done = python(script)
    assert (done.stdout, done.stderr) == ("failed False\n", "")


async def test_wrong_use_is_named(db):
    for make, words in [
        (lambda: Tracer("localhost:4318"), "4318/v1/traces"),
        (lambda: Tracer("http://collector", content="no"), "True or False"),
        (lambda: Tracer("http://collector", headers={"a": "b\r\nc: d"}), "line break"),
        (lambda: Harness(db, observers=Metrics()), "takes a list"),
        (lambda: Harness(db, observers=[Metrics]), "takes a list"),
    ]:
        with pytest.raises(UsageError, match=words):
            make()
    metrics = Metrics()
    async with Harness(db, observers=[metrics]) as harness:
        with pytest.raises(UsageError, match="one harness of a store"):
            Harness(harness.store, observers=[metrics])
