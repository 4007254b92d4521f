"""A copilot in the terminal. Press Enter while it answers: it stops, and takes what you typed, if anything.

    python examples/copilot.py                                    a scripted model, to see how it works
    python examples/copilot.py http://127.0.0.1:8080/v1 qwen3     a real one

Ask it to note something, and interrupt while it saves: the note is saved once, and the next turn knows.
"""

import asyncio
import contextlib
import sys
import threading

from pyharness import Agent, Endpoint, Harness, Run, Text, ToolCall, tool
from pyharness.cli.terminal import safe
from pyharness.testing import Call, ScriptedEndpoint, Stall

notes: list[str] = []


async def save_note(text: str) -> str:
    """Save a note for the user."""
    await asyncio.sleep(1)  # a slow system of record
    notes.append(text)
    return f"saved as note {len(notes)}"


@tool(effect="read")
async def list_notes() -> list[str]:
    """List the user's notes."""
    return notes


async def show(run: Run) -> None:
    async for event in run:
        if isinstance(event, Text):
            print(safe(event.text), end="", flush=True)
        elif isinstance(event, ToolCall):
            print(safe(f" [{event.name}]"), end="", flush=True)
    error = (await run).error
    print("" if error is None else safe(f"({error.message})"), flush=True)


async def chat(model: Endpoint) -> None:
    agent = Agent(
        "copilot", model, instructions="Be brief.", tools=[save_note, list_notes], filler="Working…"
    )
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read_keyboard() -> None:
        for line in sys.stdin:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read_keyboard, daemon=True).start()
    print('Type a message, such as "note buy milk". Enter interrupts, and Ctrl-D ends.', flush=True)
    async with Harness(":memory:") as harness, asyncio.TaskGroup() as showing:
        harness.warm(model)
        run = None
        while line := await lines.get():
            if run is not None:
                run.cancel("interrupted")
            if line.strip():
                run = harness.start(agent, line.strip(), session="terminal")
                showing.create_task(show(run))


def pretend(request: dict) -> list:
    """A model that talks slowly about what it was sent."""
    *earlier, last = request["messages"]
    if last["role"] == "user" and last["content"].lower().startswith("note "):
        return ["Saving that.", Call("save_note", {"text": last["content"][5:]})]
    known = [message["content"] for message in earlier if message["role"] in ("assistant", "tool")]
    if last["role"] == "tool":
        reply = f"It is {last['content']}."
    else:
        reply = f"The last thing I know of is {known[-1][-40:]!r}." if known else "Hello."
        reply += " I will now count until you stop me: " + ", ".join(map(str, range(1, 31))) + "."
    return [part for word in reply.split() for part in (f"{word} ", Stall(0.1))]


async def main(arguments: list[str]) -> None:
    if len(arguments) == 2:
        await chat(Endpoint(*arguments))
    elif arguments:
        sys.exit(__doc__)
    else:
        async with ScriptedEndpoint(pretend) as server:
            await chat(server.endpoint)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1:]))
