"""Typed answers. A schema is never sent beside tools, because servers then suppress the calls."""

import re
from typing import Any

from pyharness.agent.schema import Parameters, output_schema
from pyharness.errors import ToolError
from pyharness.kernel.codec import Codec, encode

_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)


class Output:
    def __init__(self, kind: Any) -> None:
        self.type, self.codec = kind, Codec(kind)
        self.schema = b"" if kind is str else encode(output_schema(kind))
        self._parameters = Parameters.of_type(kind) if self.schema else None

    def guidance(self, with_tools: bool) -> str:
        """For the prompt: a schema constrains what a model writes, but does not tell it what is wanted."""
        if not self.schema:
            return ""
        when = "Use the tools first if you need them. Then answer" if with_tools else "Answer"
        return f"{when} with only JSON that fits this schema: {self.schema.decode()}"

    def parse(self, text: str) -> Any:
        """Raises `ToolError` with what is wrong."""
        assert self._parameters is not None
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1]
        return self._parameters.bind(text if self._parameters.whole else f'{{"input":{text}}}')[0][0]

    def correction(self, problem: ToolError) -> str:
        return (
            f"Give your answer as only JSON that fits this schema: {self.schema.decode()}\n{problem.message}"
        )
