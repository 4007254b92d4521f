"""What graphs and pipelines share: their settings, their recorded shape, and their drawing."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from inspect import iscoroutinefunction
from typing import Any, Final

from pyharness.errors import UsageError
from pyharness.flows.report import mermaid, statuses
from pyharness.kernel.codec import Codec, encode
from pyharness.kernel.context import Context
from pyharness.kernel.result import Result
from pyharness.kernel.step import Effect, Step
from pyharness.kernel.tool import Options, Runnable, Tool, check_name, check_options

END: Final = "END"
Target = Runnable | Callable[..., Any]
Shape = tuple[list[str], list[tuple[str, str]]]


class Derived(Codec):
    """An output that is not stored, because the steps under it give it again."""

    derived = True

    def store(self, value: Any, argument: Any) -> tuple[Any, bytes]:
        return value, b"null"


class Flow:
    """It holds only settings, so runs share it. It is checked when it is first used, or by `check()`."""

    kind: str

    def __init__(
        self, name: str, effect: Effect, version: str | None, description: str, fallback: str | None
    ) -> None:
        check_options({"effect": effect})
        if version is not None and not isinstance(version, str):
            raise UsageError(f'version={version!r} must be text, as in version="{version}"')
        self.name, self.effect, self.version = check_name(name), effect, version
        self.description, self.fallback = description, fallback
        self._tools: dict[str, Tool[..., Any]] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @cached_property
    def step(self) -> Step:
        if not self._tools:
            raise UsageError(f"the {self.kind} {self.name} is empty: give it steps with add()")
        try:
            body, output = self._build()
        except UsageError as error:
            raise UsageError(f"in the {self.kind} {self.name}, {error.message}") from error.__cause__
        shape = encode(dict(zip(("nodes", "edges"), self._shape(), strict=True)) | self._marks())

        def action(ctx: Context, input: Any) -> Awaitable[Any]:
            ctx.enter()
            if not ctx.past and not ctx.run.replay_only:
                ctx.run.append(
                    *(("entered", self.kind) if ctx.path else ("shape", "run")), ctx.path, shape, 0.0
                )
            return body(ctx, input)

        return Step(kind=self.kind, name=self.name, action=action, codec=Derived(output), composite=True)

    def check(self) -> None:
        """Raise `UsageError` now if it could not run."""
        _ = self.step

    def mermaid(self, result: Result | None = None) -> str:
        """A Mermaid flowchart, with each step's status if given the result of a run."""
        self.check()
        return mermaid(*self._shape(), statuses(result) if result else None)

    def _declare(self, name: str, target: Target, options: Options) -> Tool[..., Any]:
        if check_name(name) in self._tools or name == END:
            raise UsageError(f"the {self.kind} {self.name} has {name!r} already: choose another name")
        self.__dict__.pop("step", None)
        return Tool(target, **(options | {"name": name}))

    def _build(self) -> tuple[Callable[[Context, Any], Awaitable[Any]], Any]:
        """The function that runs it, and the type of its output."""
        raise NotImplementedError

    def _shape(self) -> Shape:
        raise NotImplementedError

    def _marks(self) -> dict[str, Any]:
        """What else a reader of the record needs, to add its steps up to its output."""
        return {}


def names(given: Any) -> list[str]:
    """One name or several, each once."""
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def check_plain(function: Any, option: str) -> None:
    """Routers, conditions and transforms run on the loop, between steps."""
    if function is not None and (not callable(function) or iscoroutinefunction(function)):
        raise UsageError(f"{option}= takes a plain, quick function: do what must be awaited in a step")


def check_count(count: int | None, option: str) -> None:
    if count is not None and not (isinstance(count, int) and 0 < count < 1 << 63):
        raise UsageError(f"{option}={count!r} would run nothing: give a whole number from 1")
