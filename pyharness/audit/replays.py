"""Runs today's code against a record, and finds where they first differ.

What only arranges steps runs again: agents' loops, flows and their routers, functions that call or map,
and conditions for approval. What does work never runs: the record gives its outcome. Nothing is stored.
"""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from pyharness._core import (
    Journal,
    LoopDetector,
    RunInfo,
    StepRecord,
    encode_history,
    read_events,
    read_run,
    read_steps,
)
from pyharness.audit.divergence import Divergence, of_error, of_json, shown
from pyharness.audit.sources import Source, is_aside, read_intact, reading
from pyharness.errors import HarnessError, ReplayMismatch, Terminated, UsageError
from pyharness.journal import Store
from pyharness.kernel.breakers import Breaker
from pyharness.kernel.codec import Mask, encode
from pyharness.kernel.context import Context
from pyharness.kernel.execution import HANDED_OVER, Execution, Waiting
from pyharness.kernel.failures import describe, restore
from pyharness.kernel.host import Host, Settings
from pyharness.kernel.limits import Budget
from pyharness.kernel.past import earlier_runs, look_back, place_of
from pyharness.kernel.recall import AGAIN, recall
from pyharness.kernel.step import attempt, perform
from pyharness.kernel.supervision import respond
from pyharness.kernel.tool import Runnable, as_runnable

# Errors that come from outside the code: after one, a record stops short of what the code would do.
_CUTS = ("cancelled", "timeout", "budget")


async def replay(
    runnable: Runnable | Callable[..., Any],
    source: Source,
    run_id: str | None = None,
    *,
    deps: Any = None,
    mask: Mask | None = None,
    loops: LoopDetector | None = None,
    session_ttl: float | None = None,
) -> list[Divergence]:
    """The first divergence of a run or, with no id, of each run that has the runnable's name.

    `mask`, `loops` and `session_ttl` are those of the harness that made the record.
    """
    target, found = as_runnable(runnable), []
    settings = Settings(
        app=None,
        breaker=Breaker(),
        loops=loops or LoopDetector(),
        mask=mask,
        session_ttl=session_ttl,
        watch_errors=None,
    )
    async with reading(source) as store:
        host = Host(store, settings)
        try:
            for each in [run_id] if run_id is not None else await _runs_of(store, target.step.name):
                run = Replay(host, *await read_intact(store, each), deps)
                await asyncio.create_task(run.play(target))
                found += [run.divergence] if run.divergence else []
        finally:
            host.threads.shutdown(wait=False)
    return found


async def _runs_of(store: Store, name: str) -> list[str]:
    infos = reversed(await store.runs())
    if ids := [info.id for info in infos if info.name == name and not (info.erased or is_aside(info))]:
        return ids
    raise UsageError(f"the record has no run of {name!r} to replay: `pyharness runs` lists the names")


class _Tape:
    """In place of a journal: it has the recorded id and events, and keeps only the last new payload."""

    def __init__(self, run: str, data: bytes) -> None:
        self.id, self.data, self.last = run, lambda: data, b""

    def append(self, type: str, kind: str, path: str, payload: bytes, elapsed: float) -> None:
        self.last = payload


class Replay(Execution):
    divergence: Divergence | None = None

    def __init__(self, host: Host, info: RunInfo, data: bytes, deps: Any) -> None:
        self._info, self._record, events = info, read_run(data), read_events(data)
        self._opening = opening = json.loads(self._record.opening or b"")
        super().__init__(host, info.alias or info.id, Budget(**opening.get("budget", {})), deps, None)
        self._tape = _Tape(info.id, data)
        self.use(cast(Journal, self._tape))
        self.recorded, self.replay_only, self.stand_in = read_steps(data), True, self._stand_in
        self.history = encode_history(opening.get("history", []))
        ended = self._record.status in ("completed", "failed", "terminated")
        self._ending = json.loads(self._record.ending or b"{}") if ended else {}
        asks = (event for event in events if event.type == "asked")
        self._asked = {event.path for event in asks if "expires_us" in json.loads(event.payload or b"")}
        starts = (event for event in events if event.type == "started")
        self._effects = {event.path: json.loads(event.payload or b"")["effect"] for event in starts}
        # The parent's code made a fork's copies, so only what they give is of use.
        self._copied = {event.path for event in events[: opening.get("fork", {}).get("events", 0)]}
        self._unrecorded: list[str] = []

    async def play(self, runnable: Runnable) -> None:
        self.task, step, opening = asyncio.current_task(), runnable.step, self._opening
        await look_back(self, self._info, self.journal.data())

        async def action(root: Context, input: bytes) -> Any:
            self.input = runnable.accepts.restore(input, None)
            if step.composite:
                return await step.action(root, self.input)
            return await perform(root, step, 0, self.input, input)

        root = Context(self, None, replace(step, action=action, effect="read"), "", None)
        expected = self._expected()
        try:
            self._compare(
                "", "runnable", f"{opening['kind']} {self._record.name}", f"{step.kind} {step.name}"
            )
            await self._again(root, encode(opening["input"]), expected)
        except asyncio.CancelledError:
            if self.ending is None:
                raise
            _, error, escalation = self.ending
            if isinstance(error, ReplayMismatch):
                self._diverge(error.step, "steps", error.recorded, error.current)
            elif (now := _stopped(error, escalation)) != expected and (expected or self._left(root)):
                self._diverge("", "outcome", expected or "more steps", now)

    def _expected(self) -> str | None:
        """How the run ended, unless it was cut short."""
        ending = self._ending
        if "escalation" in ending:
            return _stopped(None, ending["escalation"])
        if "error" in ending:
            return None if ending["error"]["kind"] in _CUTS else of_error(ending["error"])
        overtaken = self._opening["kind"] == "agent" and ending.get("output") is None
        return shown(ending["output"]) if "output" in ending and not overtaken else None

    async def _stand_in(
        self, ctx: Context, past: StepRecord | None, argument: Any, refusal: HarnessError | None
    ) -> Any:
        """Takes the place of running a step."""
        step = ctx.step
        if self.ending:
            raise asyncio.CancelledError
        if past is None:
            # Whether that is a divergence shows when its parent can go no further.
            self._unrecorded.append(ctx.path)
            raise Waiting
        if ctx.path not in self._copied:
            await self._check(ctx, past, argument, refusal)
        ctx.input = past.input  # compared as values, where `recall` would compare bytes
        failure = json.loads(past.failure)["error"] if past.failure else None
        if step.may_call and (ctx.past or (step.composite and past.state == "finished")):
            expected = of_json(past.output) if past.state == "finished" else None
            if failure and failure["kind"] not in _CUTS:
                expected = of_error(failure)
            value = await self._again(ctx, argument, expected)
            if value is not AGAIN and past.state == "finished" and step.codec.derived:
                return value
        elif ctx.past:
            self._compare(ctx.path, "steps", self._left(ctx) or "none", "none")
        if past.output == HANDED_OVER and "escalation" in self._ending:
            raise Waiting  # a step that escalated, and so never returned
        try:
            value = recall(ctx, past, argument)
            if value is AGAIN and failure and failure["kind"] != "cancelled":
                raise restore(failure, self.id)
        except HarnessError as error:
            if isinstance(error, Terminated) or respond(step.on_error, "escalate", error) == "abort":
                raise self.stop("failed", error) from None
            raise
        if value is AGAIN:
            raise Waiting
        if step.kind == "node" and ctx.path not in self._copied:
            # To store the recorded state is to ask today's router.
            self._check_route(
                ctx.path, of_json(past.fallback or past.output), step.codec.store(value.state, argument)[1]
            )
        return value

    def _check_route(self, path: str, recorded: str, outcome: bytes) -> None:
        self._compare(path, "route", *(shown(json.loads(side).get("to")) for side in (recorded, outcome)))

    async def _check(
        self, ctx: Context, past: StepRecord, argument: Any, refusal: HarnessError | None
    ) -> None:
        """Compares all that is known of a step before it runs."""
        step, path = ctx.step, ctx.path
        self._compare(path, "kind", past.kind, step.kind)
        if past.state == "skipped":
            self._compare(path, "route", "skipped", "taken")
        if step.kind == "model":
            await self._check_prompt(path, json.loads(past.input or b"{}"), json.loads(ctx.input or b"{}"))
        elif past.input is not None:
            self._compare(path, "input", of_json(past.input), of_json(ctx.input))
        ran = path in self._effects or past.state == "finished"
        if ran and refusal is not None:
            self._compare(path, "admission", "it ran", of_error(describe(refusal)))
        if ran and not ctx.past:
            self._compare(path, "effect", self._effects.get(path, "read"), step.effect)
        if ran or path in self._asked:
            asks = step.gates and step.gates.approval and await step.gates.approval(ctx, argument)
            needs = ("not needed", "needed")
            self._compare(path, "approval", needs[path in self._asked], needs[bool(asks)])

    async def _check_prompt(self, path: str, was: dict[str, Any], now: dict[str, Any]) -> None:
        """A prompt's digest is recorded whenever it may have changed, and its text once in a session."""
        if "prompt" not in was or was["prompt"] == now.get("prompt"):
            return
        info, own = self._info, self.journal.data()
        earlier = await earlier_runs(self.host.store, info.session, *place_of(info, own))
        for data in [own, *earlier.values()]:
            for event in read_events(data):
                if (event.type, event.kind) == ("started", "model"):
                    input = json.loads(event.payload or b"")["input"]
                    was = input | was if input.get("prompt") == was["prompt"] else was
        for what in ("instructions", "tools"):
            if what in was and what in now:
                self._compare(path, what, shown(was[what]), shown(now[what]))
        what = "tools' schemas or descriptions" if "tools" in was else "instructions or tools"
        self._compare(path, what, f"the digest {was['prompt']}", f"the digest {now.get('prompt')}")

    async def _again(self, ctx: Context, argument: Any, expected: str | None) -> Any:
        """Runs a composite, and compares its outcome. Gives `AGAIN` if it has no value."""
        try:
            value, now = await attempt(ctx, argument), self._tape.last
        except Waiting:
            new = [path for path in self._unrecorded if path.startswith(ctx.prefix)]
            self._unrecorded = [path for path in self._unrecorded if not path.startswith(ctx.prefix)]
            if new and ((left := self._left(ctx)) or expected):
                self._compare(new[0], "steps", left or f"no more, and then {expected}", new[0])
            return AGAIN
        except HarnessError as raised:
            error = describe(raised)
            if of_error(error) != expected and (expected or self._left(ctx)):
                detail = f" ({error['detail']})" if "detail" in error else ""
                self._compare(ctx.path, "outcome", expected or "more steps", of_error(error) + detail)
            return AGAIN
        if left := self._left(ctx):
            self._compare(left, "steps", left, "no more")
        if expected is not None:
            if ctx.step.kind == "node" and expected.startswith("{"):
                self._check_route(ctx.path, expected, now)
            self._compare(ctx.path, "output", expected, of_json(now))
        return value

    def _left(self, ctx: Context) -> str | None:
        """The first recorded child that today's code has not asked for."""
        left = (ctx.past or {}).values()
        return next((step.path for step in left if not step.retry and step.state != "skipped"), None)

    def _compare(self, path: str, what: str, recorded: str, current: str) -> None:
        if recorded != current:
            self._diverge(path, what, recorded, current)
            raise self.stop("failed")

    def _diverge(self, path: str, what: str, recorded: str, current: str) -> None:
        self.divergence = self.divergence or Divergence(self.id, path, what, recorded, current)


def _stopped(error: HarnessError | None, escalation: object) -> str:
    return of_error(describe(error)) if error else f"the escalation {of_json(encode(escalation))}"
