"""Takes a run from its opening event to its last, whether it is new or resumed."""

import asyncio
import json
from dataclasses import asdict, dataclass
from typing import Any

from pyharness._core import RunInfo, RunRecord, encode_history, read_events, read_run, read_steps
from pyharness.errors import Cancelled, HarnessError, ReplayMismatch, Terminated, UsageError
from pyharness.kernel.codec import encode, masked
from pyharness.kernel.context import Context
from pyharness.kernel.events import Flush, Text
from pyharness.kernel.execution import Ending, Escalation, Execution, Waiting
from pyharness.kernel.failures import as_error, describe, locate, restore
from pyharness.kernel.limits import Budget, Meter, Usage
from pyharness.kernel.result import Result, usage_in
from pyharness.kernel.sessions import OnBusy
from pyharness.kernel.step import Step, perform
from pyharness.kernel.tool import Runnable

SPECULATION_SECONDS = 30.0
DEFAULT_BUDGET = Budget()


@dataclass(slots=True)
class Request:
    """What the caller asked for. A resume has only the runnable and the run's id."""

    runnable: Runnable
    alias: str | None
    input: bytes | None = None
    session: str | None = None
    on_busy: OnBusy = "queue"
    aside: bool = False  # it belongs to the session, but is no turn of it


class Driver:
    def __init__(self, run: Execution, request: Request, *, speculative: bool = False) -> None:
        self.run, self.request, self.runnable = run, request, request.runnable
        run.committed = not speculative
        self.commit_asked = run.host.loop.create_future() if speculative else None
        self._committing: asyncio.Task[None] | None = None
        self._held = False

    def commit(self) -> None:
        self.run.committed = True
        if self.commit_asked is not None and not self.commit_asked.done():
            self.commit_asked.set_result(None)

    def check_repeat(self, request: Request, run: Execution) -> None:
        """Refuse another request for the id of this live run, unless it is the same."""
        ours = self.request.input, self.request.session, self.run.history, self.runnable.step.name
        if ours != (request.input, request.session, run.history, request.runnable.step.name):
            raise _another_run(run.id)

    async def drive(self) -> Result:
        run, host = self.run, self.run.host
        run.task = asyncio.current_task()
        if run.budget.max_latency_ms is not None:
            self._apply_budget()
        try:
            try:
                stored = await self._find() if self.request.alias is not None else None
                ended = await (self._begin() if stored is None else self._reopen(stored))
                result = ended or self._end(*await self._execute())
            except asyncio.CancelledError:
                result = self._end(self._unopened_ending(), None)
        finally:
            run.ending, run.task = run.ending or Ending("failed"), None
            run.clear_alarm()
            if self._committing is not None:
                self._committing.cancel()
            if run.session is not None:
                run.session.leave(run)
            if run.events is not None:
                run.events.close()
            await self._release()
        if run.afterwards is not None:
            host.spawn(run.afterwards(), chore=True)
        return result

    async def _find(self) -> RunInfo | None:
        host, alias = self.run.host, self.request.alias or ""
        return await (host.find(alias) if self.request.input is None else host.store.find(alias))

    async def _begin(self) -> None:
        run, request, host = self.run, self.request, self.run.host
        if request.alias is not None:
            run.use(host.store.begin(request.alias, request.session))
        speculative = not run.committed
        if request.session is not None and not request.aside:
            session = run.session = host.sessions.take(request.session)
            if run.ending and (speculative or session.foreground):
                raise asyncio.CancelledError
            session.discard_speculation()
            if speculative:
                session.speculation = run
            await (session.preview(request.on_busy) if speculative else session.enter(run, request.on_busy))
            run.turns = session.before(run.journal.id, host.settings.session_ttl)
        self._open(speculative)
        if speculative:
            run.gate = host.loop.create_future()
            self._committing = host.spawn(self._commit())
        else:
            self._join()
        self._record_running({})

    def _record_running(self, fields: dict[str, Any]) -> None:
        ask = self.run.host.settings.trace_context
        if ask is not None and (context := ask()):
            fields["trace"] = context
        self.run.append("running", "run", "", encode(fields) if fields else b"{}", 0.0)

    def _open(self, speculative: bool) -> None:
        run, request, step = self.run, self.request, self.runnable.step
        fields = {"run_id": request.alias, "session": request.session, "kind": step.kind}
        fields["version"] = self.runnable.version
        extra = b',"speculative":true' if speculative else b""
        if step.guarded:
            extra += b',"guarded":true'
        if run.budget is not DEFAULT_BUDGET:
            extra += b',"budget":%b' % encode(asdict(run.budget))
        if run.history:
            extra += b',"history":[%b]' % b",".join(run.history)
        payload = b'%b,"input":%b%b}' % (encode(fields)[:-1], request.input or b"null", extra)
        run.append("initializing", "run", step.name, payload, 0.0)
        run.host.hold(run.journal)
        run.opened = self._held = True
        if request.alias is not None:
            run.claimed_at = 1

    def _join(self) -> None:
        run = self.run
        if run.session is not None:
            run.session.join(run.journal, steal=self.request.on_busy == "interrupt")
            run.claimed_at = run.journal.events
            if run.interrupted:
                run.interrupt()

    async def _commit(self) -> None:
        run = self.run
        assert self.commit_asked is not None and run.gate is not None
        try:
            async with asyncio.timeout(SPECULATION_SECONDS):
                await self.commit_asked
            if run.session is not None:
                await run.session.enter(run, self.request.on_busy)
            run.append("committed", "run", "", b"{}", 0.0)
            self._join()
            run.gate.set_result(None)
        except TimeoutError:
            run.stop("terminated", Cancelled(f"commit() was not called within {SPECULATION_SECONDS:g} s"))
        except HarnessError as error:
            run.stop("terminated", error)

    async def _reopen(self, info: RunInfo) -> Result | None:
        """Take a stored run up again, or give its result if it has ended."""
        run, host = self.run, self.run.host
        run.committed = True
        data = await host.read(info.id)
        record = read_run(data, info.live)
        opening = self._check_same(record, info)
        if not self._can_go_on(record.status):
            return await self._recorded(record, data, info)
        if info.session is not None:
            run.session = host.sessions.take(info.session)
            run.session.discard_speculation()
            await run.session.enter(run, "queue", resuming=info.id)
        run.use(await host.acquire(info.id, foreground=True))
        self._held = True
        if not self._can_go_on(run.journal.status):  # another process got there first
            return await self._recorded(read_run(data := run.journal.data()), data, info)
        run.opened = True
        if opening.get("speculative") and not any(event.type == "committed" for event in read_events(data)):
            raise run.stop("terminated", Cancelled("the run was speculative, and was never committed"))
        if run.journal.status in ("running", "failed"):
            run.append("retrying", "run", "", b"{}", 0.0)
        # Whoever follows the journal from here has not seen the opening event.
        about = {"kind": opening["kind"], "name": record.name, "session": info.session}
        self._record_running({"reason": "resumed", **about})
        self._restore(opening, run.journal.data())
        if run.session is not None:
            await run.session.sync()
            run.turns = run.session.before(info.id, host.settings.session_ttl)
            run.overtaken = (info.position or 0) < run.session.position
        run.claimed_at = run.journal.events
        return None

    def _can_go_on(self, status: str) -> bool:
        """Only a resume, and not a repeated id, retries a failure."""
        return status not in ("completed", "terminated") and (
            status != "failed" or self.request.input is None
        )

    def _check_same(self, record: RunRecord, info: RunInfo) -> dict[str, Any]:
        request, name = self.request, self.run.id
        if record.opening is None:
            raise UsageError(f"run {name} has been erased, so it cannot be resumed")
        opening: dict[str, Any] = json.loads(record.opening)
        if request.input is not None:
            history = [json.loads(message) for message in self.run.history]
            given = json.loads(request.input), request.session, history
            if given != (opening["input"], info.session, opening.get("history", [])):
                raise _another_run(name)
        was = f"{opening['kind']} {record.name!r}, version {opening['version']!r}"
        now = f"{self.runnable.step.kind} {self.runnable.step.name!r}, version {self.runnable.version!r}"
        if was != now:
            raise ReplayMismatch(f"run {name} is of the {was}, not of the {now}: resume it with the first")
        self.run.input = self.runnable.accepts.restore(encode(opening["input"]), None)
        return opening

    def _restore(self, opening: dict[str, Any], data: bytes) -> None:
        run = self.run
        run.history = encode_history(opening.get("history", []))
        run.recorded = read_steps(data)
        run.steps = sum(map(len, run.recorded.values()))
        if run.budget is DEFAULT_BUDGET and "budget" in opening:
            run.budget = Budget(**opening["budget"])
        self._apply_budget()

    def _apply_budget(self) -> None:
        run = self.run
        if run.budget.max_latency_ms is not None:
            run.deadline = run.started + run.budget.max_latency_ms / 1000
            run.set_alarm(run.deadline)

    async def _recorded(self, record: RunRecord, data: bytes, info: RunInfo) -> Result:
        run, step, ending = self.run, self.runnable.step, json.loads(record.ending or b"{}")
        output = error = None
        if "error" in ending:
            error = restore(ending["error"], run.id)
        elif "escalation" in ending:
            output = Escalation(**ending["escalation"])
        elif step.codec.derived:
            run.recorded, run.replay_only = read_steps(data), True
            ended, output = await self._execute()
            if ended.error is not None:
                raise ended.error
        else:
            output = step.codec.restore(encode(ending.get("output")), run.input)
        fallback = ending.get("fallback")
        return Result(
            run.id, record.status, data, output=output, error=error, fallback=fallback, live=info.live
        )

    async def _execute(self) -> tuple[Ending, Any]:
        run, step, budget = self.run, self.runnable.step, self.run.budget
        if budget.max_tokens is not None or budget.max_cost is not None:
            spent = usage_in(run.journal.data()).values() if run.recorded and run.opened else ()
            run.meter = Meter(budget, sum(spent, Usage()))
        ending, output = Ending("completed"), None
        try:
            if not run.ending:
                output = await self._perform_root(step)
        except Waiting:
            ending = Ending("paused" if run.pausing else "waiting_input")
        except asyncio.CancelledError:
            ending = Ending("paused")  # unless the run was stopped, the loop is shutting down
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as raised:  # a panic in Rust is no Exception
            error = locate(as_error(raised, step.name, run.id), run.id, "", run.mask)
            ending = Ending("terminated" if isinstance(error, Terminated) else "failed", error)
        ending = run.ending or ending
        if run.gate is not None and not run.gate.done():
            ending = await self._await_commit(ending)
        return ending, output

    async def _await_commit(self, ending: Ending) -> Ending:
        """A speculative run that has come to its end takes its place only when it is committed."""
        run = self.run
        assert run.gate is not None and self._committing is not None
        if not (isinstance(ending.error, Cancelled) or ending.status == "paused" or self._committing.done()):
            run.ending = None
            if run.events is not None and not run.committed:
                # Its reader may be waiting for the end of the text before it commits.
                self._say_fallback(ending)
                run.events.close()
            try:
                await asyncio.shield(run.gate)
                return ending
            except asyncio.CancelledError:
                ending = run.ending or Ending("paused")
        return ending if ending.status == "terminated" else Ending("terminated", self._discarded())

    async def _perform_root(self, step: Step) -> Any:
        run = self.run
        if step.composite:
            output = await step.action(Context(run, None, step, "", None), run.input)
        else:
            output = await perform(Context(run, None, step, "", None), step, 0, run.input, self.request.input)
        if step.kind != "agent" and isinstance(output, str) and not run.said and not run.replay_only:
            run.say(output)
        return output

    def _discarded(self) -> HarnessError:
        return locate(Cancelled("the run was stopped before it had begun"), self.run.id, "", None)

    def _unopened_ending(self) -> Ending:
        """A run that is stopped while it waits for its session is recorded, and stays out of history."""
        run = self.run
        if not run.opened:
            if self.request.input is None or self._held or not hasattr(run, "journal"):
                raise (run.ending and run.ending.error) or self._discarded()
            self._open(not run.committed)
        if run.ending is None or (run.ending.error is None and run.journal.status != "running"):
            return Ending("terminated", self._discarded())
        return run.ending

    def _say_fallback(self, ending: Ending) -> str | None:
        line = self.runnable.fallback
        if not line or not (ending.error or ending.escalation) or isinstance(ending.error, Cancelled):
            return None
        if self.run.events is not None and not self.run.events.closed:
            self.run.emit(Flush())
            self.run.emit(Text(line, "fallback"))
        return line

    def _end(self, ending: Ending, output: Any) -> Result:
        run = self.run
        run.ending = ending
        fields: dict[str, Any] = {"said": "".join(run.said)} if run.said else {}
        if fallback := self._say_fallback(ending):
            fields["fallback"] = fallback
        stored = b""
        if ending.error is not None:
            fields["error"], output = describe(ending.error), None
        elif ending.escalation is not None:
            fields["escalation"] = output = ending.escalation
        elif ending.status == "completed":
            stored = b'"output":%b' % (b"null" if output is None else self._stored(output))
        payload = b"{%b}" % b",".join(filter(None, (stored, encode(fields)[1:-1] if fields else b"")))
        run.append(ending.status, "run", "", masked(payload, run.mask) if run.mask else payload, 0.0)
        if run.session is not None:
            run.session.update(run.journal)
        data, live = run.journal.data(), run.journal.id in run.host.writes
        return Result(
            run.id, ending.status, data, output=output, error=ending.error, fallback=fallback, live=live
        )

    def _stored(self, output: Any) -> bytes:
        codec = self.runnable.step.codec
        return b"null" if codec.derived else codec.dump(output)

    async def _release(self) -> None:
        run, host, session = self.run, self.run.host, self.run.session
        try:
            if self._held:
                await host.release(run.journal)
                if session is not None and session.first is None:
                    session.first = next(iter(session.turns), None)
        except HarnessError:
            if session is not None:
                session.forget()
            raise
        finally:
            if session is not None:
                host.sessions.give_back(session)


def _another_run(run_id: str) -> UsageError:
    return UsageError(f"run {run_id} exists with another input or session: give this run an id of its own")
