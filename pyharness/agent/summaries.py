"""Summarises what a window is about to drop, in a run of its own, after the turn has ended."""

import json
from typing import TYPE_CHECKING

from pyharness.errors import HarnessError
from pyharness.kernel import notes
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import Execution, log
from pyharness.kernel.host import Host
from pyharness.kernel.lifecycle import Driver
from pyharness.kernel.limits import DEFAULT_BUDGET
from pyharness.kernel.opening import Request
from pyharness.model import Endpoint

if TYPE_CHECKING:
    from pyharness.agent.agent import Agent

INSTRUCTIONS = (
    "Summarise this conversation in a few sentences, for the assistant who will continue it. "
    "Keep every name, number, decision and open request."
)


def latest(run: Execution) -> tuple[str, int]:
    """The summary so far, and how many messages it stands for.

    It names the last run that it covers, as a late report or a resume can change how many messages one has.
    """
    stored = next((turn.summary for turn in reversed(run.turns) if turn.summary is not None), None)
    if stored is None:
        return "", 0
    note, covered = json.loads(stored), 0
    for turn in run.turns:
        covered += len(turn.messages)
        if turn.id == note["through"]:
            return note["text"], covered
    return "", 0


async def summarise(agent: "Agent", endpoint: Endpoint, turn: Execution, end: int, room: int) -> None:
    """Extend the summary towards message number `end`, by about `room` bytes at most."""
    session = turn.session
    if session is None or session.summarising or turn.journal.id not in session.turns:
        return
    (text, covered), start, through = latest(turn), 0, None
    limit = len(text) + room
    for earlier in turn.turns:
        more = "".join(f"\n{message.decode()}" for message in earlier.messages) if start >= covered else ""
        if start >= end or (through and len(text) + len(more) > limit):
            break
        if more:
            text, through = text + more[:room], earlier.id
        start += len(earlier.messages)
    if through is None:
        return
    session.summarising = True
    try:
        writer = type(agent)("summary", endpoint, instructions=INSTRUCTIONS, fallback=None)
        summary = await _write(writer, text.strip(), turn.host, session.name)
        await notes.note(turn.host, turn.id, turn, "summary", {"text": summary, "through": through})
    except HarnessError as error:
        log.warning("a summary failed (%s), and will be tried after the next turn", error.kind)
    finally:
        session.summarising = False


async def _write(writer: "Agent", text: str, host: Host, session: str) -> str:
    # It belongs to the session, so that it is erased with it, but never joins its history.
    run = Execution(host, "", DEFAULT_BUDGET, None, None)
    run.use(host.store.begin(None, session))
    run.id, run.input = run.journal.id, text
    result = await Driver(run, Request(writer, None, encode(text), session, aside=True)).drive()
    if result.status != "completed":
        await notes.terminate(host, run.id, "the summary was given up")  # nobody will resume it
    return str(result.output)
