"""A harness behind LiveKit Agents. Call `answer` from your job's entry point, with your own AgentSession."""

from livekit.agents import AgentSession

from pyharness import Agent, Harness
from pyharness.integrations.livekit import HarnessAgent


async def answer(harness: Harness, agent: Agent, session: AgentSession, call_id: str, **start) -> None:
    """`start` is for `AgentSession.start`, as in `room=ctx.room`."""
    await session.start(HarnessAgent(harness, agent, session=call_id), **start)
    await session.generate_reply(instructions="Greet the caller.")
