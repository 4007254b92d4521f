"""Passing a conversation from one agent to another. A handoff is a tool."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pyharness.agent.toolbox import Offered
from pyharness.kernel.tool import Tool

if TYPE_CHECKING:
    from pyharness.agent.agent import Agent


def transfer_tool(colleagues: "Mapping[str, Agent]") -> Offered:
    async def transfer(agent: str) -> str:
        return f"Transferred. You are now {agent}."

    listed = "\n".join(f"- {name}: {agent.description}".rstrip(": ") for name, agent in colleagues.items())
    schema = {"properties": {"agent": {"type": "string", "enum": [*colleagues]}}, "required": ["agent"]}
    description = f"Hand the conversation to the colleague who is best placed to continue it:\n{listed}"
    # Going round is found by who hands to whom, and not by the calls.
    made = Tool.from_schema(
        "transfer", schema, transfer, description=description, effect="read", polling=True
    )
    return Offered(made, transfers=True)


def in_team(root: "Agent", name: str | None) -> "Agent":
    """The agent of that name that `root` can reach by handoffs, or else `root`."""
    team = [root]
    for agent in team:
        if agent.name == name:
            return agent
        team += [colleague for colleague in agent.colleagues.values() if colleague not in team]
    return root
