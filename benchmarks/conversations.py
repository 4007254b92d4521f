"""Play recorded conversations through an agent, and compare its calls and transcripts with the recordings.

The file has one conversation a line: {"id", "tools", "messages"}, in OpenAI's chat format. The scripted
endpoint speaks the recorded assistant's part, and the tools give the recorded results.
"""

import argparse
import asyncio
import itertools
import json
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

from pyharness import Agent, Harness, LoopDetector, Tool
from pyharness.testing import Call, ScriptedEndpoint

Json = dict[str, Any]

_READS = ("calculate", "find_", "get_", "list_", "search_", "think")
_CLOSING = {"role": "assistant", "content": "The recording ends here."}


def transcript(messages: list[Json]) -> list[Json]:
    """The recording, made to end on an answer: a last question goes, and a last tool result gets one."""
    if messages[-1]["role"] == "tool":
        return [*messages, _CLOSING]
    return messages[:-1] if messages[-1]["role"] == "user" else messages


def reply(message: Json) -> list[str | Call]:
    calls = [Call(**call["function"], id=call["id"]) for call in message.get("tool_calls", [])]
    return [message["content"], *calls] if message.get("content") else [*calls]


def calls_in(messages: list[Json]) -> list[tuple[str, Json]]:
    functions = [call["function"] for message in messages for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def difference(found: list[Json], recorded: list[Json]) -> str | None:
    """The first field in which two transcripts differ."""

    def fields(message: Json) -> Json:
        ids = [call["id"] for call in message.get("tool_calls", [])] or message.get("tool_call_id")
        text = message.get("content") or ""
        return {"role": message.get("role"), "text": text, "calls": calls_in([message]), "call ids": ids}

    for at, pair in enumerate(itertools.zip_longest(found, recorded, fillvalue={})):
        ours, theirs = map(fields, pair)
        for name in ours:
            if ours[name] != theirs[name]:
                return f"{name}: message {at} has {ours[name]!r:.200}, recorded as {theirs[name]!r:.200}"
    return None


async def play(harness: Harness, conversation: Json, *, polling: bool) -> str | None:
    """Why the conversation did not match, as "cause: details", if it did not."""
    recorded = transcript(conversation["messages"])
    results = deque(message["content"] for message in recorded if message["role"] == "tool")
    made = []

    def tool(name: str, parameters: Json, description: str = "") -> Tool:
        async def function(**arguments: Any) -> str:
            made.append((name, arguments))
            return results.popleft()

        effect = "read" if name.startswith(_READS) else "write"
        return Tool.from_schema(name, parameters, function, description=description, effect=effect)

    tools = [tool(**each["function"]) for each in conversation["tools"]]
    found = [message for message in recorded[:1] if message["role"] == "system"]
    instructions = found[0]["content"] if found else ""
    with ScriptedEndpoint(
        [reply(message) for message in recorded if message["role"] == "assistant"]
    ) as server:
        loops = LoopDetector(polling=[each["function"]["name"] for each in conversation["tools"] if polling])
        agent = Agent("recorded", server.endpoint, instructions=instructions, tools=tools, loops=loops)
        for question in [message["content"] for message in recorded if message["role"] == "user"]:
            result = await harness.run(agent, question, session=conversation["id"])
            if result.status != "completed":
                return f"{type(result.error).__name__}: the run is {result.status}: {result.error}"
            found += result.messages
    if fault := difference(found, recorded) or difference(server.requests[-1]["messages"], recorded[:-1]):
        return f"a call was refused: {fault}" if results else fault
    return None if made == calls_in(recorded) else "tools: they were not called as the transcript says"


async def play_all(conversations: list[Json], *, polling: bool) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        async with Harness(Path(folder, "runs.db")) as harness:
            faults = {each["id"]: await play(harness, each, polling=polling) for each in conversations}
    return {name: fault for name, fault in faults.items() if fault}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--allow-loops", action="store_true", help="let the recorded model repeat itself")
    options = parser.parse_args()
    path = options.file
    try:
        conversations = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        calls = sum(len(calls_in(conversation["messages"])) for conversation in conversations)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{path} is not a file of conversations: {error!r}")
    start = time.monotonic()
    faults = asyncio.run(play_all(conversations, polling=options.allow_loops))
    for name, fault in faults.items():
        print(f"{name}: {fault}")
    for cause, count in Counter(fault.partition(":")[0] for fault in faults.values()).items():
        print(f"{count} differ for this cause: {cause}")
    matched, took = len(conversations) - len(faults), time.monotonic() - start
    print(f"{matched} of {len(conversations)} conversations ({calls:,} calls in all) match, in {took:.1f} s")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
