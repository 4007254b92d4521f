import asyncio
import json
from collections.abc import AsyncIterator

import pytest

from examples.content import content, scripted
from pyharness import Agent, Budget, Context, Default, Pipeline, Restart, ToolError, audit, errors
from pyharness.cli import main
from pyharness.testing import ScriptedEndpoint


def pipeline(**options):
    return Pipeline("p", effect="read", **options)


async def broken() -> int:
    raise ToolError("down")


def unstorable() -> asyncio.Event:
    return asyncio.Event()


def statuses(flow, result):
    return {name: stage.status for name, stage in flow.report(result).stages.items()}


async def test_a_stage_starts_when_its_own_inputs_are_ready_and_a_join_runs_once(harness):
    second, joins = asyncio.Event(), []

    async def slow(input):
        await second.wait()
        await asyncio.sleep(0.01)
        return "slow"

    async def deep(quick):
        second.set()
        return quick + 1

    flow = pipeline().add("slow", slow).add("quick", lambda n: n + 1).add("deep", deep, after=["quick"])
    flow.add("join", lambda slow, deep: joins.append(1) or [slow, deep], after=["slow", "deep"])
    result = await harness.run(flow, 1)
    assert (result.output["join"], joins) == (["slow", 3], [1])
    report = flow.report(result)
    assert report.critical_path == ["slow", "join"]
    assert report.stages["slow"].seconds >= 0.01
    assert report.throughput == pytest.approx(4 / report.seconds)
    assert await audit.replay(flow, harness.store, result.run_id) == []


async def test_a_branch_that_is_not_taken_is_skipped_and_its_join_runs(harness):
    def build(wanted):
        flow = pipeline().add("pick", lambda side: side, to=["left", "right"])
        flow.add("left", lambda: 1).add("right", lambda: 2).add("more", lambda right: right, after="right")
        flow.add("maybe", lambda: 3, when=lambda input: input == wanted)
        return flow.add("join", lambda left, more=0: left + more, after=["left", "more"])

    result = await harness.run(flow := build("right"), "left")
    assert result.output == {"pick": "left", "left": 1, "join": 1}
    assert [name for name, is_ in statuses(flow, result).items() if is_ == "skipped"] == [
        "right",
        "more",
        "maybe",
    ]
    assert '"right: skipped"' in flow.mermaid(result)
    assert (await harness.resume(build("left"), result.run_id)).output == result.output
    assert "legal targets are left, right" in (await harness.run(flow, "up")).error.message


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.add("a", broken, after="b").add("b", broken, after="a"), "a -> b -> a"),
        (lambda p: p.add("a", broken, after="typo"), "'typo', which is no stage"),
        (lambda p: p.add("a", broken).add("a", broken), "already"),
        (lambda p: p.add("a", broken).add("b", lambda typo: 1, after="a"), "parameter 'typo'"),
        (lambda p: p.add("a", broken).add("b", lambda a: 1), "parameter 'a'"),
        (lambda p: p.add("a", lambda x: 1, inputs={"x": "typo.field"}), "'typo'"),
        (lambda p: p.add("a", lambda x: 1, until=bool), "max_rounds"),
        (lambda p: p.add("a", lambda x: 1, each="y"), "each="),
        (lambda p: p.add("a", unstorable), "cannot be stored as a Event"),
    ],
)
def test_a_mistake_is_an_error_before_anything_runs(build, message):
    with pytest.raises(errors.UsageError, match=message):
        build(pipeline()).check()


async def test_inputs_are_mapped_and_checked_and_each_taker_has_its_own_copy(harness):
    def total(n: int, size: int) -> int:
        return n + size

    flow = (
        pipeline().add("a", lambda n: {"n": n, "items": [1]}).add("b", lambda a: a["items"].pop(), after="a")
    )
    flow.add("c", total, after="b", inputs={"n": "a.n", "size": lambda a: len(a["items"])}, effect="write")
    assert (await harness.run(flow, 2)).output == {"a": {"n": 2, "items": [1]}, "b": 1, "c": 3}
    result = await harness.run(flow, "two")
    assert (result.status, result.pending, result.error.step) == ("failed", [], "c#0")
    assert "cannot take its `n`" in result.error.message


@pytest.mark.parametrize(
    ("policy", "outputs"),
    [("skip", {}), ("ignore", {"a": None, "b": [None]}), (Default(4), {"a": 4, "b": [4]})],
)
async def test_a_stage_that_fell_back_is_shown_so(harness, policy, outputs):
    flow = pipeline().add("a", broken, on_error=policy).add("b", lambda a: [a], after="a")
    result = await harness.run(flow)
    assert result.output == (await harness.resume(flow, result.run_id)).output == outputs
    assert statuses(flow, result)["a"] == "fell_back"


async def test_a_stage_that_gives_none_has_not_been_skipped(harness):
    flow = pipeline().add("a", lambda: None, on_error="skip").add("b", lambda: 1, after="a")
    assert (await harness.run(flow)).output == {"a": None, "b": 1}


@pytest.mark.parametrize("policy", ["abort", "escalate"])
async def test_a_failure_leaves_no_sibling_running_unseen(harness, policy):
    writing, go, ended = asyncio.Event(), asyncio.Event(), []

    async def read():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append("read")

    async def write():
        writing.set()
        await go.wait()

    async def fail():
        await writing.wait()
        await broken()

    flow = pipeline().add("read", read).add("write", write, effect="write").add("fail", fail, on_error=policy)
    result = await harness.run(flow)
    assert (result.status, ended) == ("failed", ["read"])
    assert [(each.name, each.kind) for each in result.pending] == [("write", "running")]
    go.set()


async def test_a_stage_has_a_time_out(harness):
    flow = pipeline().add("a", asyncio.Event().wait, timeout=0.01, on_error=Restart(2, delay=0))
    error = (await harness.run(flow)).error
    assert (type(error), error.attempts) == (errors.StepTimeout, 2)


async def test_a_run_resumes_from_its_checkpoints_on_its_own_version_only(harness):
    calls = []

    def build(first="pay", version="v1", fee=1):
        flow = Pipeline("p", version=version).add(first, lambda: calls.append("pay") or 5)
        inputs = {"sum": lambda input: input + fee}
        flow.add("ship", lambda sum: calls.append(sum), after=first, inputs=inputs, approval=True)
        return flow.add("free", lambda: calls.append("free"), after=first)

    waiting = await harness.run(build(), 1)
    assert waiting.pending[0].arguments == {"sum": 2}
    await harness.decide(waiting.run_id, waiting.pending[0].id, "approve", by="me")
    with pytest.raises(errors.ReplayMismatch, match=r"'v1'.*'v2'"):
        await harness.resume(build(version="v2"), waiting.run_id)
    for changed in (build("charge"), build(fee=100)):
        assert isinstance((await harness.resume(changed, waiting.run_id)).error, errors.ReplayMismatch)
    assert (await harness.resume(build(), waiting.run_id)).status == "completed"
    assert calls == ["pay", "free", 2]


async def test_a_map_keeps_its_limit_and_its_order_and_resumes_by_item(harness):
    live, peaks = set(), []

    async def square(n: int, ctx: Context) -> int:
        if n == 7 and not ctx.deps:
            raise ToolError("seven")
        live.add(n)
        peaks.append(len(live))
        for _ in range(3 - n % 3):
            await asyncio.sleep(0)
        live.discard(n)
        return n * n

    def build(**options):
        flow = pipeline().add("squares", square, each="n", limit=3, **options)
        return flow.add("sum", lambda squares: sum(squares), after="squares")

    partial = await harness.run(flow := build(on_error="skip"), [*range(8)])
    assert (partial.output["squares"], max(peaks)) == ([0, 1, 4, 9, 16, 25, 36], 3)
    assert statuses(flow, partial)["squares"] == "partial"
    assert (await harness.resume(flow, partial.run_id)).output == partial.output
    failed = await harness.run(build(), [*range(8)])
    peaks.clear()
    assert (await harness.resume(build(), failed.run_id, deps=True)).output["sum"] == 140
    assert len(peaks) <= 3


async def test_a_loop_ends_on_its_criterion_or_at_its_bound(harness):
    def build(**options):
        return pipeline().add("a", lambda n: n * 2, until=lambda n: n > 9, max_rounds=3, carry="n", **options)

    assert (await harness.run(build(), 3)).output == {"a": 12}
    assert "max_rounds=3" in (await harness.run(build(), 1)).error.message
    result = await harness.run(flow := build(on_error="ignore"), 1)
    assert (result.output, statuses(flow, result)) == ({"a": 8}, {"a": "fell_back"})
    assert (await harness.resume(flow, result.run_id)).output == {"a": 8}


@pytest.mark.parametrize("failing", ["", "writer", "reader"])
async def test_a_stream_is_bounded_and_its_reader_stands_on_what_was_recorded(harness, failing):
    failures, made, leads = {failing}, [], []

    def trip(who, n):
        if n == 5 and who in failures:
            failures.clear()
            raise OSError

    async def numbers() -> AsyncIterator[int]:
        made.clear()
        for n in range(20):
            trip("writer", n)
            made.append(n)
            yield n + 100 * ("writer" in failures)

    async def total(numbers: AsyncIterator[int]) -> int:
        seen = []
        async for n in numbers:
            trip("reader", n)
            seen.append(n)
            leads.append(len(made) - len(seen))
            await asyncio.sleep(0)
        return sum(seen)

    flow = pipeline().add("numbers", numbers, buffer=2).add("total", total, after="numbers")
    assert (await harness.run(flow)).output == {"numbers": [*range(20)], "total": 190}
    assert failing == "reader" or max(leads) <= 2


async def test_a_reader_may_stop_early_and_is_fed_again_on_resume(harness):
    async def numbers():
        for n in range(50):
            yield n

    async def first(numbers: AsyncIterator[int]) -> int:
        return await anext(numbers)

    async def last(numbers: AsyncIterator[int], ctx: Context) -> int:
        seen = [n async for n in numbers]
        return seen[-1] if ctx.deps else await broken()

    flow = pipeline().add("numbers", numbers, buffer=1).add("first", first, after="numbers")
    flow.add("last", last, after="numbers")
    for width in (1, 2, 64):
        failed = await harness.run(flow, budget=Budget(max_fan_out=width))
        outputs = (await harness.resume(flow, failed.run_id, deps=True)).output
        assert (outputs["first"], outputs["last"]) == (0, 49)
    with pytest.raises(errors.UsageError, match='effect="read"'):
        flow.add("save", first, after="numbers", effect="write").check()


async def test_agents_and_pipelines_are_stages(harness, server):
    def upper(text: str) -> str:
        return text.upper()

    flow = pipeline().add("draft", Agent("writer", server.endpoint))
    flow.add("inner", pipeline().add("upper", upper), after="draft")
    server.add("tides")
    assert (await harness.run(flow, "write")).output == {"draft": "tides", "inner": {"upper": "TIDES"}}


VERSIONS = """
from pyharness import Pipeline
old = Pipeline("p", version="v1", effect="read").add("out", lambda n: 4 // n, on_error="escalate")
new = Pipeline("p", version="v2", effect="read").add("out", lambda n: n)
"""


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    (tmp_path / "compared.py").write_text(VERSIONS)
    monkeypatch.syspath_prepend(tmp_path)

    def run(data, *options):
        (tmp_path / "cases.jsonl").write_bytes(data)
        status = main(["compare", "compared:old", "compared:new", str(tmp_path / "cases.jsonl"), *options])
        return status, *capsys.readouterr()

    return run


def test_compare_tables_outputs_scores_and_failures(compare):
    data = b'\xef\xbb\xbf{"input":2,"expected":2}\r\n\r\n{"id":"z\\u001b","input":0,"expected":0}'
    status, out, err = compare(data, "--output", "out")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert rows[:2] == ["case p v1 score p v2 score", "1 2 1.00 2 1.00"]
    assert {"mean score 0.50 1.00", "failures 1 0", "cost 0 0"} <= set(rows)
    assert (status, "2 of 2 cases" in err, "\x1b" in out) == (1, True, False)
    status, out, _ = compare(b'{"input":1}', "--json")
    assert (status, json.loads(out)["a"]["output"]) == (0, {"out": 4})


@pytest.mark.parametrize(
    ("data", "message"),
    [(b'{"input":1}\n{', "line 2"), (b"[1]", '"input"'), (b"", "no cases"), (b"\xff\xfe{", "UTF-8")],
)
def test_compare_names_what_is_wrong_with_a_data_set(compare, data, message):
    status, out, err = compare(data)
    assert (status, out, message in err) == (2, "", True)


@pytest.mark.parametrize(("confidence", "review"), [("0.6", "finished"), ("0.9", "skipped")])
async def test_the_content_example_is_reviewed_when_confidence_is_low(harness, confidence, review):
    with ScriptedEndpoint(lambda request: scripted(request).replace("0.6", confidence)) as server:
        result = await harness.run(flow := content(server.endpoint), "tides")
    assert statuses(flow, result)["review"] == review
    assert ("the sun" in result.output["article"]) == (review == "finished")


async def test_a_condition_is_not_asked_again_of_a_write_that_began(harness):
    def build(holds):
        return Pipeline("p").add("pay", lambda: 1 / 0, when=lambda: holds)

    failed = await harness.run(build(True))
    assert [each.kind for each in (await harness.resume(build(False), failed.run_id)).pending] == ["unknown"]


async def test_a_condition_that_raised_is_asked_again(harness):
    failed = await harness.run(pipeline().add("a", lambda: 1, when=lambda: 1 / 0))
    assert "when= of a raised ZeroDivisionError" in failed.error.message
    mended = pipeline().add("a", lambda: 1, when=lambda: False)
    assert (await harness.resume(mended, failed.run_id)).output == {}
