"""Takes a run from its opening event to its last, whether it is new or resumed."""

import asyncio
from typing import Any

from pyharness._core import RunInfo, read_run, read_steps
from pyharness.errors import HarnessError, Terminated
from pyharness.kernel import opening
from pyharness.kernel.context import Context
from pyharness.kernel.endings import record_ending, recorded_result
from pyharness.kernel.execution import Ending, Execution, Waiting
from pyharness.kernel.failures import as_error, locate
from pyharness.kernel.limits import Meter
from pyharness.kernel.result import Result, usage_in
from pyharness.kernel.resuming import another_run, reopen
from pyharness.kernel.speculation import Speculation
from pyharness.kernel.step import perform


class Driver:
    def __init__(self, run: Execution, request: opening.Request, *, speculative: bool = False) -> None:
        self.run, self.request, self.runnable = run, request, request.runnable
        self.speculation = Speculation(run, request) if speculative else None

    def commit(self) -> None:
        if self.speculation is not None:
            self.speculation.commit()

    def check_repeat(self, request: opening.Request, run: Execution) -> None:
        """Refuse another request for the id of this live run, unless it is the same."""
        ours = self.request.input, self.request.session, self.run.history, self.runnable.step.name
        if ours != (request.input, request.session, run.history, request.runnable.step.name):
            raise another_run(run.id)

    async def drive(self) -> Result:
        run = self.run
        run.task = asyncio.current_task()
        run.start_clock()
        try:
            stored = await self._find() if self.request.alias is not None or run.host.store.remote else None
            if stored is None:
                await self._begin()
            elif not await reopen(run, self.request, stored):
                return await self._recorded(stored)
            ending, output = await self._execute()
            if self.speculation is not None:
                ending = await self.speculation.conclude(ending)
            result = record_ending(run, self.runnable, ending, output)
        except asyncio.CancelledError:
            result = record_ending(run, self.runnable, self._stopped_early(), None)
        finally:
            await self._release()
        if run.afterwards is not None and not run.host.closing:
            run.host.spawn(run.afterwards(), chore=True)
        return result

    async def _find(self) -> RunInfo | None:
        host, alias = self.run.host, self.request.alias or ""
        if self.request.input is None:
            return await host.find(alias)
        if host.store.remote:
            return await opening.unstoppable(self.run, opening.find_in_order(self.run, self.request))
        return await host.store.find(alias)

    async def _begin(self) -> None:
        run, request = self.run, self.request
        if request.alias is not None:
            run.use(run.host.store.begin(request.alias, request.session))
        if request.session is not None and not request.aside:
            await opening.enter_session(run, request.session, request.on_busy)
        speculation = None if run.committed else self.speculation
        opening.record_opening(run, request, speculative=speculation is not None)
        if speculation is not None:
            speculation.begin()
        else:
            opening.join_session(run, request.on_busy)
            if run.session is not None and run.host.store.remote:
                await opening.unstoppable(run, opening.secure_turn(run, run.session, request.on_busy))
        opening.record_running(run, {})

    async def _execute(self) -> tuple[Ending, Any]:
        run, budget = self.run, self.run.budget
        if budget.max_tokens is not None or budget.max_cost is not None:
            spent = usage_in(run.journal.data()).values() if run.recorded and run.opened else ()
            run.meter = Meter(budget, spent)
        ending, output = Ending("completed"), None
        try:
            if not run.ending:
                output = await self._perform_root()
        except Waiting:
            ending = Ending("paused" if run.pausing else "waiting_input")
        except asyncio.CancelledError:
            ending = Ending("paused")  # unless the run was stopped, the loop is shutting down
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as raised:  # a panic in Rust is no Exception
            error = locate(as_error(raised, self.runnable.step.name, run.id), run.id, "", run.mask)
            ending = Ending("terminated" if isinstance(error, Terminated) else "failed", error)
        return run.ending or ending, output

    async def _perform_root(self) -> Any:
        run, step = self.run, self.runnable.step
        root = Context(run, None, step, "", None)
        if step.composite:
            output = await step.action(root, run.input)
        else:
            # A run that is met again has had its input checked, as values and not as bytes.
            past = root.past.get(f"{step.name}#0") if root.past else None
            input = past.input if past else self.request.input or self.runnable.accepts.dump(run.input)
            output = await perform(root, step, 0, run.input, input)
        if step.kind != "agent" and isinstance(output, str) and not run.said and not run.replay_only:
            run.say(output)
        return output

    async def _recorded(self, info: RunInfo) -> Result:
        """The result of a run that has ended. An output that its steps add up to comes of replaying them."""
        run, output = self.run, None
        data = await run.host.read(info.id)
        if self.runnable.step.codec.derived and (read_run(data).ending or b"").startswith(b'{"output"'):
            run.recorded, run.replay_only = read_steps(data), True
            ending, output = await self._execute()
            if ending.status != "completed":
                raise ending.error or run.never_began()
        return recorded_result(run, self.runnable, data, info.live, output)

    def _stopped_early(self) -> Ending:
        """A new run that is withdrawn from its session's queue is recorded, and stays out of history."""
        run = self.run
        if not run.opened:
            if self.request.input is None or run.held or not hasattr(run, "journal"):
                raise (run.ending and run.ending.error) or run.never_began()
            opening.record_opening(run, self.request, speculative=not run.committed)
        ending = run.ending or Ending("paused")
        can_pause = run.journal.status == "running"
        return ending if ending.error or can_pause else Ending("terminated", run.never_began())

    async def _release(self) -> None:
        run, session = self.run, self.run.session
        run.close()
        if self.speculation is not None:
            self.speculation.close()
        try:
            if run.held:
                await run.host.release(run.journal)
                if session is not None and next(iter(session.turns), None) == run.journal.id:
                    session.first = run.journal.id
        except HarnessError:
            if session is not None:
                session.forget()
            raise
        finally:
            if session is not None:
                run.host.sessions.give_back(session)
