"""The tools that an agent offers its model."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from pyharness.agent.schema import Parameters
from pyharness.errors import UsageError
from pyharness.kernel.codec import Codec, encode
from pyharness.kernel.tool import Runnable, Tool


class _Results(Codec):
    """A tool's result is only ever shown to a model, so its caller gets the JSON."""

    unstated = "This call took effect. Its result is not known."

    def store(self, value: Any, argument: Any) -> tuple[bytes, bytes]:
        data = encode(value)
        return data, data

    given = store

    def restore(self, data: bytes, argument: Any) -> bytes:
        return data

    def ignored(self, argument: Any) -> tuple[bytes, bytes]:
        return self.store("This call failed and was skipped.", argument)


RESULTS = _Results()


class Offered:
    def __init__(self, given: Callable[..., Any] | Runnable, *, transfers: bool = False) -> None:
        tool = given if isinstance(given, Tool) else Tool(given)
        if not re.fullmatch(r"[\w.-]{1,64}", tool.name) or tool.name == "lambda":
            raise UsageError(
                f"a model cannot call {tool.name!r}: give tool(..., name=) one word of up to 64 letters"
            )
        if tool.schema is not None:
            self.parameters = Parameters.from_schema(tool.schema)
        elif tool.inner is not None:
            self.parameters = Parameters.of_type(tool.inner.accepts.annotation)
        else:
            self.parameters = Parameters.of(tool.function, skip=tool.context_name)
        self.name, self.transfers = tool.name, transfers
        self.step = tool.as_step("tool", RESULTS, lambda arguments: arguments)
        # An agent that is a tool may write, unless it is declared a read.
        self.ordered = tool.options.get("effect") != "read"
        self.may_nest = tool.context_name is not None
        self.polling, self.filler = tool.options.get("polling", False), tool.options.get("filler")
        own = tool.__doc__ if tool.inner else None
        self.description = tool.options.get("description") or own or self.parameters.description


class Toolbox:
    def __init__(self, tools: Iterable[Offered]) -> None:
        self.tools: dict[str, Offered] = {}
        for each in tools:
            if self.tools.setdefault(each.name, each) is not each:
                raise UsageError(f"two tools are called {each.name!r}: rename one with tool(..., name=)")
        described = [
            {"name": each.name, "description": each.description, "parameters": each.parameters.schema}
            for each in self.tools.values()
        ]
        self.encoded = (
            encode([{"type": "function", "function": each} for each in described]) if described else b""
        )
