"""Pipelines: stages that each start as soon as the stages they need have ended."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Self, Unpack

from pyharness.errors import HarnessError, UsageError
from pyharness.flows.binding import INPUT, Given
from pyharness.flows.flow import Flow, Shape, Target, check_count, check_plain, names
from pyharness.flows.report import Report, report
from pyharness.flows.stages import Call, Declared, Stage, branches
from pyharness.flows.streams import Stream
from pyharness.kernel.annotations import is_frozen
from pyharness.kernel.codec import Codec
from pyharness.kernel.context import Context
from pyharness.kernel.execution import Waiting
from pyharness.kernel.failures import as_error
from pyharness.kernel.recall import mismatch
from pyharness.kernel.result import Result
from pyharness.kernel.step import Effect
from pyharness.kernel.supervision import OnError
from pyharness.kernel.tool import Rules


class Pipeline(Flow):
    kind = "pipeline"

    def __init__(
        self,
        name: str,
        *,
        input: Any = None,
        effect: Effect = "write",
        version: str | None = None,
        description: str = "",
        fallback: str | None = None,
    ) -> None:
        super().__init__(name, effect, version, description, fallback)
        self._input = input
        self._declared: dict[str, Declared] = {}

    def add(
        self,
        name: str,
        stage: Target,
        /,
        *,
        after: str | Iterable[str] = (),
        inputs: Mapping[str, Given] | None = None,
        when: Callable[..., Any] | None = None,
        to: str | Iterable[str] = (),
        each: str | None = None,
        limit: int | None = None,
        until: Callable[[Any], Any] | None = None,
        max_rounds: int | None = None,
        carry: str | None = None,
        buffer: int = 16,
        on_error: OnError | Literal["skip"] | None = None,
        **options: Unpack[Rules],
    ) -> Self:
        """Add a stage. Its parameters are named after stages in `after`, or mapped by `inputs`.

        It runs only `when` that holds. With `to` it is a switch, and returns the branch to take. With `each`
        it runs for each item of that parameter, `limit` at once. With `until` it runs again, at most
        `max_rounds` times, and its parameter `carry` gets the round before.
        """
        policy: Any = {"on_error": "ignore" if on_error == "skip" else on_error} if on_error else {}
        tool = self._declare(name, stage, options | policy)
        if name == INPUT:
            raise UsageError(f"{INPUT!r} names the run's input: call the stage something else")
        if (until is None) != (max_rounds is None) or (carry and not until) or (limit and not each):
            raise UsageError(
                f"for {name}, until= needs max_rounds=, carry= needs both, and limit= needs each="
            )
        if sum(map(bool, (to, each, until))) > 1:
            raise UsageError(f"{name} can have only one of to=, each= and until=: use two stages")
        for option, count in (("limit", limit), ("max_rounds", max_rounds), ("buffer", buffer)):
            check_count(count, option)
        transforms = [("inputs", given) for given in (inputs or {}).values() if not isinstance(given, str)]
        for option, function in (("when", when), ("until", until), *transforms):
            check_plain(function, option)
        self._tools[name] = tool
        self._declared[name] = Declared(
            tool=tool,
            after=names(after),
            inputs=dict(inputs or {}),
            when=when,
            to=names(to),
            each=each,
            limit=limit,
            until=until,
            max_rounds=max_rounds or 1,
            carry=carry,
            buffer=buffer,
            skips=on_error == "skip",
        )
        return self

    @property
    def accepts(self) -> Codec:
        self.check()
        return self._plan.accepts

    def report(self, result: Result) -> Report:
        """Each stage's status and latency in a run, its throughput, and its critical path."""
        self.check()
        return report({name: stage.needs for name, stage in self._plan.stages.items()}, result)

    def _marks(self) -> dict[str, Any]:
        maps = [name for name, stage in self._declared.items() if stage.each]
        skips = [name for name, stage in self._declared.items() if stage.skips]
        return {mark: stages for mark, stages in (("maps", maps), ("skips", skips)) if stages}

    def _shape(self) -> Shape:
        stages = self._plan.stages
        return [*stages], [(need, name) for name, stage in stages.items() for need in stage.needs]

    def _build(self) -> tuple[Callable[[Context, Any], Awaitable[Any]], Any]:
        from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

        plan = self._plan = Plan(self._declared, self._input, self.effect)
        outputs = {name: stage.output.annotation | None for name, stage in plan.stages.items()}
        return lambda ctx, input: Schedule(plan, ctx, input).run(), TypedDict(self.name, outputs, total=False)  # type: ignore[operator]


class Plan:
    """The stages, checked, with what each waits for."""

    def __init__(self, declared: Mapping[str, Declared], input: Any, effect: Effect) -> None:
        switches: dict[str, list[str]] = {}
        for name, each in declared.items():
            for branch in each.to:
                switches.setdefault(branch, []).append(name)
        self.stages = {
            name: Stage(each, switches.get(name, []), declared, effect) for name, each in declared.items()
        }
        try:
            TopologicalSorter({name: stage.needs for name, stage in self.stages.items()}).prepare()
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise UsageError(f"the stages {cycle} wait for each other: for a loop, use until=") from None
        # By stage, those that wait for its end, and those that wait only for its first chunk.
        self.followers: dict[str, list[Stage]] = {name: [] for name in declared}
        self.readers: dict[str, list[Stage]] = {name: [] for name in declared}
        for stage in self.stages.values():
            if not all(name in declared and self.stages[name].streams for name in stage.streamed.values()):
                raise UsageError(f"{stage.name} takes an AsyncIterator, which only a stage that yields gives")
            whole = [s for name, s in stage.sources.items() if name not in stage.streamed] + [stage.when]
            live = {*stage.streamed.values()} - {name for source in whole if source for name in source.names}
            for need in stage.needs:
                (self.readers if need in live else self.followers)[need].append(stage)
        self.accepts = Codec(input or self._input_type())
        self.frozen_input = is_frozen(self.accepts.annotation)

    def _input_type(self) -> Any:
        """That of the first annotated parameter that takes the run's input as it is."""
        for stage in self.stages.values():
            for name, source in stage.sources.items():
                kind = stage.parameters[name].annotation
                if source.whole == INPUT and (kind is not Any or name == stage.declared.each):
                    return list[kind] if name == stage.declared.each else kind  # type: ignore[valid-type]
        return Any


class Schedule:
    """One run of a plan. A task takes ready stages one after another, so a chain needs only one."""

    def __init__(self, plan: Plan, ctx: Context, input: Any) -> None:
        self.plan, self.ctx, self.input = plan, ctx, input
        self.outputs: dict[str, Any] = {}  # a stage that was skipped has none
        self.streams: dict[str, Stream] = {}
        self.unmet = {name: len(stage.needs) for name, stage in plan.stages.items()}
        self.ready = deque(stage for stage in plan.stages.values() if not stage.needs)
        self.tasks: set[asyncio.Task[None]] = set()
        self.idle = 0  # tasks that are about to take a ready stage
        self.ended = asyncio.get_running_loop().create_future()
        self.waiting = False

    async def run(self) -> dict[str, Any]:
        ctx, stages = self.ctx, self.plan.stages
        for record in (ctx.past or {}).values():
            if record.name not in stages:
                raise mismatch(ctx, f"the step {record.path}", f"only the stages {[*stages]!s:.300}")
        self._staff()
        try:
            await self.ended
        finally:
            self.ready.clear()
            for task in self.tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)
        if self.waiting:
            raise Waiting
        return {name: self.outputs[name] for name in stages if name in self.outputs}

    def _staff(self) -> None:
        while self.idle < len(self.ready) and len(self.tasks) < self.ctx.run.budget.max_fan_out:
            self.idle += 1
            self.tasks.add(asyncio.create_task(self._work()))

    async def _work(self) -> None:
        try:
            while self.ready and not self.ended.done():
                self.idle -= 1
                await self._take(self.ready.popleft())
                self.idle += 1
                self._staff()
        except BaseException as error:
            if not self.ended.done():
                self.ended.set_exception(error)
            return
        self.idle -= 1
        self.tasks.discard(asyncio.current_task())
        if not self.tasks and not self.ended.done():
            self.ended.set_result(None)

    async def _take(self, stage: Stage) -> None:
        name, ctx = stage.name, self.ctx
        reads = {key: self.streams.get(source) or _nothing() for key, source in stage.streamed.items()}
        call = Call({}, reads, Stream(stage.declared.buffer) if stage.streams else None)
        try:
            verdict = self._is_skipped(stage)
            if verdict is True:
                self._release(self.plan.readers[name])
            else:
                if call.writes:
                    self._open(stage, call.writes)
                work = stage.fail(ctx, call, verdict) if verdict else stage.perform(ctx, self._output, call)
                self._keep(stage, call, await work)
            self._release(self.plan.followers[name])
        except Waiting:
            self.waiting = True
            if call.writes:
                call.writes.end(None, waiting=True)
        finally:
            for stream in reads.values():
                stream.leave(name)

    def _keep(self, stage: Stage, call: Call, value: Any) -> None:
        declared = stage.declared
        skipped = declared.skips and call.ignored
        if call.writes:
            call.writes.end(None if skipped else value)
        if not skipped:
            self.outputs[stage.name] = value
        if declared.tool.inner and not declared.each and value is not None:
            self.ctx.keep(declared.tool.inner.step, stage.copy(value))

    def _open(self, stage: Stage, stream: Stream) -> None:
        """Start the readers that need nothing else. Only one that has a task may hold the writer back."""
        self.streams[stage.name] = stream
        self._release(self.plan.readers[stage.name])
        self._staff()
        if self.idle >= len(self.ready):
            ready = [reader for reader in self.plan.readers[stage.name] if not self.unmet[reader.name]]
            stream.readers = {reader.name: 0 for reader in ready}

    def _release(self, stages: list[Stage]) -> None:
        for stage in stages:
            self.unmet[stage.name] -= 1
            if not self.unmet[stage.name]:
                self.ready.append(stage)

    def _is_skipped(self, stage: Stage) -> bool | HarnessError:
        """Whether it is on a branch that was not taken, or why that is unknown. This is journaled."""
        ctx, path, outputs = self.ctx, f"{self.ctx.prefix}{stage.name}#0", self.outputs
        past = ctx.past.get(path) if ctx.past else None
        # A failure that left nothing behind may have been the condition's own.
        anew = past and past.retry and past.state == "failed" and f"{path}/" not in ctx.run.recorded
        if past is not None and not anew and ctx.run.stand_in is None:  # a replay decides again
            return past.state == "skipped"
        chosen = [stage.name in branches(outputs.get(switch)) for switch in stage.switches]
        streams = self.streams
        fed = [
            name in outputs or (name in streams and not streams[name].ended) for name in stage.declared.after
        ]
        try:
            reached = any(chosen or [True]) and any(fed or [True])
            if reached and (stage.when is None or stage.when.get(self._output)):
                return False
        except Exception as raised:
            return as_error(raised, f"when= of {stage.name}", ctx.run.id)
        if not ctx.run.replay_only:
            ctx.run.append("skipped", "stage", path, b"{}", 0.0)
        return True

    def _output(self, name: str) -> Any:
        if name != INPUT:
            return self.plan.stages[name].copy(self.outputs.get(name))
        codec = self.plan.accepts
        return self.input if self.plan.frozen_input else codec.load(codec.dump(self.input))


def _nothing() -> Stream:
    """The stream of a stage that was skipped."""
    stream = Stream(1)
    stream.end(None)
    return stream
