"""The least that an agent loop can be: no validation, record, limits or error handling."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from ..fixture import INSTRUCTIONS, Ask, ChatSetup

# Sends a request's body, and passes on each line of the response.
Post = Callable[[bytes, Callable[[str], None]], Awaitable[None]]

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}


def loop(setup: ChatSetup, post: Post) -> Ask:
    tools = {function.__name__: function for function in setup.tools}
    request: dict[str, Any] = {"model": setup.model, "stream": True, "temperature": 0}
    request["tools"] = [
        {
            "type": "function",
            "function": {"name": name, "description": tool.__doc__, "parameters": _PARAMETERS},
        }
        for name, tool in tools.items()
    ]
    request["messages"] = [{"role": "system", "content": INSTRUCTIONS}, *setup.history]
    opening = json.dumps(request).encode().removesuffix(b"]}")

    async def ask(question: str, hear: Callable[[str], object]) -> None:
        messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
        calls: list[dict[str, Any]] = []

        def read(line: str) -> None:
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                if text := choice["delta"].get("content"):
                    hear(text)
                for call in choice["delta"].get("tool_calls", ()):
                    if "id" in call:
                        calls.append(call)
                    else:
                        calls[-1]["function"]["arguments"] += call["function"]["arguments"]

        while True:
            await post(b"%b,%b}" % (opening, json.dumps(messages)[1:].encode()), read)
            if not calls:
                return
            messages.append({"role": "assistant", "tool_calls": calls.copy()})
            for call in calls:
                result = await tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            calls.clear()

    return ask
