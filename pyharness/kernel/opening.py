"""Begins a new run: takes its place in its session, and records what it was asked."""

import asyncio
from collections.abc import Awaitable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from pyharness._core import RunInfo
from pyharness.errors import Conflict
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import Execution
from pyharness.kernel.limits import DEFAULT_BUDGET
from pyharness.kernel.sessions import POLL_SECONDS, OnBusy, Session
from pyharness.kernel.tool import Runnable

T = TypeVar("T")


@dataclass(slots=True)
class Request:
    """What the caller asked for. A resume has only the runnable and the run's id."""

    runnable: Runnable
    alias: str | None
    input: bytes | None = None
    session: str | None = None
    on_busy: OnBusy = "queue"
    aside: bool = False  # it belongs to the session, but is no turn of it


async def unstoppable(run: Execution, wait: Awaitable[T]) -> T:
    """A stop does not cancel this wait: the session says what becomes of the message."""
    task, run.task = run.task, None
    try:
        return await wait
    finally:
        run.task = task


async def find_in_order(run: Execution, request: Request) -> RunInfo | None:
    """Look a new message's id up in a remote store, and let no later message of its session get ahead."""
    session = None if request.session is None else run.host.sessions.take(request.session)
    try:
        async with session.arriving if session else nullcontext():
            return None if request.alias is None else await run.host.store.find(request.alias)
    finally:
        if session is not None:
            run.host.sessions.give_back(session)


async def enter_session(run: Execution, name: str, on_busy: OnBusy) -> None:
    """Wait for the run's turn, and give it the turns before. A speculative run only looks."""
    session = run.session = run.host.sessions.take(name)
    if run.committed:
        session.discard_speculation()
        session.line_up(run, on_busy)
    elif run.ending:
        raise asyncio.CancelledError
    else:
        session.discard_speculation()
        session.speculation = run
    await unstoppable(run, session.wait_for_turn(run, on_busy))
    run.turns = session.before(run.journal.id, run.host.settings.session_ttl)


def record_opening(run: Execution, request: Request, *, speculative: bool) -> None:
    step = request.runnable.step
    fields = {"run_id": request.alias, "session": request.session, "kind": step.kind}
    fields["version"] = request.runnable.version
    extra = b',"speculative":true' if speculative else b""
    if step.guarded:
        extra += b',"guarded":true'
    if run.mask is not None:
        extra += b',"masked":true'
    if run.app:
        extra += b',"app":%b' % encode(run.app)
    if run.budget is not DEFAULT_BUDGET:
        extra += b',"budget":%b' % run.budget.encoded
    opening = b'%b,"input":%b%b' % (encode(fields)[:-1], request.input or b"null", extra)
    payload = opening + b"}"
    if run.history:  # in one copy, as it can be long
        pieces = run.history.copy()
        pieces[0] = opening + b',"history":[' + pieces[0]
        pieces[-1] += b"]}"
        payload = b",".join(pieces)
    run.append("initializing", "run", step.name, payload, 0.0)
    run.host.hold(run.journal)
    run.open()
    if request.alias is not None:
        run.claimed_at = 1


def join_session(run: Execution, on_busy: OnBusy) -> None:
    if run.session is not None:
        run.session.join(run.journal, steal=on_busy == "interrupt")
        run.claimed_at = run.journal.events


async def secure_turn(run: Execution, session: Session, on_busy: OnBusy) -> None:
    """Store the run's place before it says anything. If another worker got there first, follow that one."""
    unexplained = 0
    while True:
        position = session.position
        try:
            return await run.host.store.flush(run.journal)
        except Conflict:
            session.forget()
            await session.sync()
            # A rival may have left already. A conflict that keeps coming with none is over the run's id.
            unexplained = 0 if session.has_rival(position) else unexplained + 1
            if unexplained > 2:
                raise
        run.journal.unjoin()
        await asyncio.sleep(POLL_SECONDS)
        await session.wait_for_turn(run, on_busy)
        run.turns = session.before(run.journal.id, run.host.settings.session_ttl)
        join_session(run, on_busy)


def record_running(run: Execution, fields: dict[str, Any]) -> None:
    ask = run.host.settings.trace_context
    if ask is not None and (context := ask()):
        fields["trace"] = context
    run.append("running", "run", "", encode(fields) if fields else b"{}", 0.0)
