"""Summarises what a window is about to drop, in a run of its own, after the turn has ended."""

import json
from typing import TYPE_CHECKING

from pyharness.errors import HarnessError
from pyharness.kernel import notes
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import Execution, log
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
    """The summary so far, and how many messages it stands for."""
    for turn in reversed(run.turns):
        if turn.summary is not None:
            note = json.loads(turn.summary)
            return note["text"], note["messages"]
    return "", 0


async def summarise(
    agent: "Agent", endpoint: Endpoint, turn: Execution, before: str, messages: list[bytes], covers: int
) -> None:
    session = turn.session
    if session is None or session.summarising:
        return
    session.summarising = True
    writer = type(agent)("summary", endpoint, instructions=INSTRUCTIONS, fallback=None)
    # It belongs to the session, so that it is erased with it, but never joins its history.
    run = Execution(turn.host, "", DEFAULT_BUDGET, None, None)
    run.use(turn.host.store.begin(None, session.name))
    run.id, run.input = (
        run.journal.id,
        "\n".join([before, *(message.decode() for message in messages)]).strip(),
    )
    try:
        result = await Driver(run, Request(writer, None, encode(run.input), session.name, aside=True)).drive()
        await notes.note(turn.host, turn.id, turn, "summary", {"text": result.output, "messages": covers})
    except HarnessError as error:
        log.warning("a summary failed (%s), and will be tried after the next turn", error.kind)
    finally:
        session.summarising = False
