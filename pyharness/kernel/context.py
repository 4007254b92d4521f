"""What a step's function is given: its place in the run, and the way to run steps under it."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from itertools import groupby
from math import inf
from time import monotonic
from typing import Any, NoReturn

from pyharness._core import StepRecord
from pyharness.errors import HarnessError, LoopDetected, UsageError
from pyharness.kernel.codec import Codec, encode, masked
from pyharness.kernel.execution import HANDED_OVER, Escalation, Execution, Waiting
from pyharness.kernel.recall import mismatch
from pyharness.kernel.step import Effect, Step, perform
from pyharness.kernel.tool import Runnable, as_runnable

CATCH_UP_SECONDS = 1.0


class Context:
    """Take it as `ctx: Context` in a tool, node, stage, guard or instructions.

    Users rely on `key`, `deps`, `run_id`, `session`, `outputs`, `history`, `cut_off`, `call`, `map` and
    `escalate`. The rest is one attempt's state, which the kernel keeps here.
    """

    # Slots, as one is made for every step, and a default on the class is several times slower to read.
    __slots__ = (  # noqa: RUF023
        "run", "parent", "step", "path", "input", "composite", "effect", "started", "deadline", "speak",
        "running", "finished", "timed_out", "abandoned", "error", "task", "once", "notes", "past", "branches",
        "since", "_visits", "_outputs",
    )  # fmt: skip

    def __init__(self, run: Execution, parent: "Context | None", step: Step, path: str, input: bytes | None):
        self.run = run
        self.parent = parent
        self.step = step
        self.path = path
        self.input = input
        self.composite = step.composite
        self.effect: Effect = step.effect
        self.started, self.deadline = 0.0, inf
        self.since = 0  # the event after which its children come
        self.speak = False  # whether an agent that it calls may speak
        self.running = self.finished = self.timed_out = self.abandoned = False
        self.error: HarnessError | None = None
        self.task: asyncio.Task[Any] | None = None  # a write's own
        self.once: str | None = None
        self.notes: dict[str, Any] | None = None  # recorded with a failure
        self.past: dict[str, StepRecord] | None = None  # children that have yet to be replayed
        self.branches: dict[str, asyncio.Task[Any]] | None = None  # the task of each call in progress
        self._visits: dict[str, int] | None = None
        self._outputs: dict[str, Any] | None = None
        if run.recorded and (past := run.recorded.pop(self.prefix, None)):
            self.past, self.composite, self.effect = past, True, "read"

    @property
    def key(self) -> str:
        """The same for each attempt at this step, in any process, and for no other step."""
        from hashlib import sha256

        return sha256(f"{self.run.journal.id}/{self.path}".encode()).hexdigest()[:32]

    @property
    def deps(self) -> Any:
        """What the caller gave as `deps=`. It is never stored, and never shown to a model."""
        return self.run.deps

    @property
    def run_id(self) -> str:
        return self.run.id

    @property
    def session(self) -> str | None:
        return self.run.session.name if self.run.session else None

    @property
    def outputs(self) -> dict[str, Any]:
        """By name, the latest typed output of each agent that this step or its ancestors ran."""
        return (self.parent.outputs if self.parent else {}) | (self._outputs or {})

    @property
    def history(self) -> list[dict[str, Any]]:
        """The messages before this run, in OpenAI's format. They can change across a resume."""
        earlier = [*self.run.history, *(message for turn in self.run.turns for message in turn.messages)]
        return [json.loads(message) for message in earlier]

    @property
    def cut_off(self) -> bool:
        """Whether the user missed some of the reply before this run."""
        return bool(self.run.turns) and self.run.turns[-1].cut_off

    def call(self, runnable: Runnable | Callable[..., Any], input: Any = None) -> Coroutine[Any, Any, Any]:
        """Run an agent, graph, pipeline or function as a step under this one."""
        target = as_runnable(runnable)
        return self._call(target, self._visit(target), input, first=True)

    def map(
        self, runnable: Runnable | Callable[..., Any], items: Iterable[Any], *, limit: int | None = None
    ) -> Coroutine[Any, Any, list[Any]]:
        """Call it for each item, at most `limit` at once. The results keep the order of the items."""
        if limit is not None and limit < 1:
            raise UsageError(f"limit={limit} would run nothing: give 1 or more")
        target = as_runnable(runnable)
        visit = self._visit(target)
        return self.together(
            lambda at, item: self._call(target, f"{visit}.{at}", item, at == 0), items, limit
        )

    def escalate(self, reason: str, *, priority: str = "normal", context: Any = None) -> NoReturn:
        """End the run by handing it to a person. The run is completed, and its output is the `Escalation`."""
        data = encode(Escalation(reason, priority, context))
        stored = json.loads(masked(data, self.run.mask) if self.run.mask else data)
        if self.running and not self.composite:  # or a write would be left with no outcome
            self.run.append("finished", self.step.kind, self.path, HANDED_OVER, 0.0)
            self.finished = True
        raise self.run.stop("completed", escalation=Escalation(**stored))

    @property
    def prefix(self) -> str:
        return f"{self.path}/" if self.path else ""

    def child(self, step: Step, index: int | str, input: bytes | None) -> "Context":
        path = f"{self.path}/{step.name}#{index}" if self.path else f"{step.name}#{index}"
        child = object.__new__(Context)  # a call of the class would enter the interpreter anew
        Context.__init__(child, self.run, self, step, path, input)
        return child

    def as_recorded(self, child: Step, index: int | str, codec: Codec, input: bytes) -> bytes:
        """A child's input as the journal has it, if that is the same value. A set's order varies."""
        past = (self.past or {}).get(f"{self.prefix}{child.name}#{index}")
        if past is not None and past.input and past.input != input and len(past.input) == len(input):
            with suppress(HarnessError):
                if codec.load(past.input) == codec.load(input):
                    return past.input
        return input

    def keep(self, child: Step, output: Any) -> None:
        if child.kind == "agent" and child.codec.annotation is not str:
            self._outputs = (self._outputs or {}) | {child.name: output}

    def enter(self) -> None:
        """Become a composite, if the nesting allows it."""
        run = self.run
        if self.abandoned or self.error or (self.running and self.finished):
            raise asyncio.CancelledError
        if self.step.gates and not (self.running or self.finished):
            raise UsageError(
                f"a check of {self.step.name} cannot call steps: call them in the function itself"
            )
        if not self.composite:
            self.composite = True
            self.deadline = self.deadline if self.step.timeout else inf
            entered = run.append("entered", self.step.kind, self.path, b"{}", 0.0)
            self.since = self.since or entered
        if "/" in self.path or not run.budget.max_depth > 1:
            names = [part.partition("#")[0] for part in self.path.split("/") if part]
            if loop := run.host.settings.loops.check_chain([name for name, _ in groupby(names)]):
                raise run.stop("terminated", LoopDetected(f"{loop.message}. {loop.suggestion}"))
            if len(names) >= run.budget.max_depth:
                raise run.stop("terminated", run.budget.exceeded("max_depth", f" in {' → '.join(names)}"))

    async def together(
        self, work: Callable[[int, Any], Awaitable[Any]], items: Iterable[Any], limit: int | None = None
    ) -> list[Any]:
        """Do `work(position, item)` for each item. An error cancels the rest, and none is left running."""
        pending, results, waiting = enumerate(items), {}, False

        async def worker(first: tuple[int, Any]) -> None:
            nonlocal waiting
            entry: tuple[int, Any] | None = first
            while entry is not None:
                try:
                    results[entry[0]] = await work(*entry)
                except Waiting:
                    waiting = True
                entry = None if waiting and self.run.pausing else next(pending, None)

        width = min(limit or self.run.budget.max_fan_out, self.run.budget.max_fan_out)
        firsts = [entry for _, entry in zip(range(width), pending, strict=False)]
        await all_or_none([asyncio.create_task(worker(entry)) for entry in firsts])
        if waiting:
            raise Waiting
        return [results[position] for position in range(len(results))]

    async def end_branches(self) -> None:
        """A function can leave calls behind, as `asyncio.gather` does when one raises. None outlives it."""
        tasks = set((self.branches or {}).values())
        try:
            if isinstance(sys.exception(), Waiting):
                await asyncio.wait(tasks)
        finally:
            self.abandoned = True
            for task in tasks:
                if not task.cancelling():  # or its cleaning up would be cut short
                    task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _visit(self, target: Runnable) -> int:
        visits = self._visits = self._visits or {}
        visit = visits[target.step.name] = visits.get(target.step.name, -1) + 1
        return visit

    async def _call(self, target: Runnable, index: int | str, input: Any, first: bool) -> Any:
        self.enter()
        step, (value, data) = target.step, accept(target, input, self.run)
        path = f"{self.prefix}{step.name}#{index}"
        past = self.past.get(path) if self.past else None
        if past is not None and past.input != data:
            data = self.as_recorded(step, index, target.accepts, data)
        branches = self.branches = {} if self.branches is None else self.branches
        if (past is None or past.output is None) and (task := asyncio.current_task(self.run.host.loop)):
            branches[path] = task
        try:
            if past is None and first and self.past:
                await self._expect(path)
            output = await perform(self, step, index, value, data)
        finally:
            branches.pop(path, None)
        self.keep(step, output)
        return output

    async def _expect(self, path: str) -> None:
        """A new step waits until the recorded ones are replayed, or a renamed write would run twice."""
        deadline = monotonic() + CATCH_UP_SECONDS
        while self.past and path not in self.past:
            if monotonic() > deadline:
                raise mismatch(self, f"the step {next(iter(self.past))}", f"the step {path}")
            await asyncio.sleep(0.001)


def accept(target: Runnable, input: Any, run: Execution) -> tuple[Any, bytes]:
    """An input as the runnable gets it, and as the journal holds it."""
    value, data = target.accepts.store(input, None)
    if run.mask is not None:
        data = masked(data, run.mask)
        value = target.accepts.restore(data, None)
    return value, data


async def all_or_none(tasks: "list[asyncio.Task[Any]]") -> None:
    """Wait for tasks. The first error, or a cancellation, ends them all before it is raised."""
    try:
        done = (await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))[0] if tasks else set()
    finally:
        if left := [task for task in tasks if task.cancel() or task.cancelled() or task.exception()]:
            await asyncio.gather(*left, return_exceptions=True)
    for task in sorted((task for task in tasks if task in done), key=asyncio.Task.cancelled):
        task.result()
