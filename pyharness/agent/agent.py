"""An agent: a model, its instructions and its tools. It holds only settings, so runs share it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from pyharness._core import LoopDetector
from pyharness.agent.conversation import converse
from pyharness.agent.guards import guard_step
from pyharness.agent.handoffs import transfer_tool
from pyharness.agent.models import Model, Models
from pyharness.agent.output import Output
from pyharness.agent.prompt import Prompt
from pyharness.agent.toolbox import Offered, Toolbox
from pyharness.errors import UsageError
from pyharness.kernel.codec import Codec
from pyharness.kernel.step import Step
from pyharness.kernel.supervision import OnError, check_policy
from pyharness.kernel.tool import Runnable, check_name
from pyharness.model import Endpoint


class Agent:
    def __init__(
        self,
        name: str,
        model: Model,
        *,
        instructions: str | Callable[..., Any] = "",
        tools: Iterable[Callable[..., Any] | Runnable] = (),
        input: Any = str,
        output: Any = str,
        description: str = "",
        handoffs: "Sequence[Agent] | Callable[[], Sequence[Agent]]" = (),
        input_guards: Sequence[Callable[..., Any]] = (),
        output_guards: Sequence[Callable[..., Any]] = (),
        on_error: OnError | None = None,
        loops: LoopDetector | None = None,
        window: int | None = None,
        summarise: bool | Endpoint = False,
        speak: bool = False,
        filler: str | None = None,
        filler_after: float = 0.7,
        fallback: str | None = "Sorry, I could not finish that.",
        version: str | None = None,
    ) -> None:
        check_policy(on_error)
        lists: dict[str, object] = {
            "tools": tools,
            "input_guards": input_guards,
            "output_guards": output_guards,
        }
        for option, given in (lists if callable(handoffs) else lists | {"handoffs": handoffs}).items():
            if isinstance(given, str) or not isinstance(given, Iterable):
                raise UsageError(f"{option}= takes a list, even of one, not a {type(given).__name__}")
        if (window is not None and window < 1) or (summarise and window is None):
            raise UsageError("window= is a number of tokens above 0, and summarise= needs one")
        self.name, self.description, self.version = check_name(name), description, version
        self.instructions, self.loops, self.window, self.summarise = instructions, loops, window, summarise
        self.speak, self.filler, self.filler_after, self.fallback = speak, filler, filler_after, fallback
        self.models = Models(model, on_error)
        self.output = Output(output)
        self.accepts = Codec(input)
        self.input_guard = guard_step("input_guard", input_guards)
        self.output_guard = guard_step("output_guard", output_guards)
        self._tools, self._handoffs = [Offered(each) for each in tools], handoffs
        self.step = Step(
            kind="agent",
            name=name,
            action=partial(converse, self),
            codec=self.output.codec,
            composite=True,
            guarded=self.input_guard is not None,
        )
        if not callable(handoffs):
            _ = self.toolbox  # so that a mistake shows where it was made

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    @cached_property
    def colleagues(self) -> "dict[str, Agent]":
        agents = list(self._handoffs() if callable(self._handoffs) else self._handoffs)
        if not all(isinstance(agent, Agent) and agent.output.type == self.output.type for agent in agents):
            raise UsageError(f"the handoffs of {self.name} must be agents with the same output= as its own")
        if len({agent.name for agent in agents}) < len(agents):
            raise UsageError(f"two handoffs of {self.name} share a name: rename one")
        return {agent.name: agent for agent in agents}

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([*self._tools, *([transfer_tool(self.colleagues)] if self.colleagues else [])])

    @cached_property
    def prompt(self) -> Prompt:
        return Prompt(self.instructions, self.output.guidance(bool(self.toolbox.tools)), self.toolbox)
