"""Users' functions as steps: what they declare, and the step that follows from it."""

import inspect
import re
from collections.abc import Awaitable, Callable
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from pyharness.errors import UsageError
from pyharness.kernel.admission import APPROVAL_SECONDS, Check, Gates
from pyharness.kernel.breakers import Breaker
from pyharness.kernel.calling import Arguments, caller, context_parameter
from pyharness.kernel.codec import Codec
from pyharness.kernel.signatures import Signature, unwrap
from pyharness.kernel.step import Effect, Step
from pyharness.kernel.supervision import OnError, check_policy

if TYPE_CHECKING:
    from pyharness.kernel.context import Context

P = ParamSpec("P")
R = TypeVar("R")


class Runnable(Protocol):
    """An agent, a graph, a pipeline or a function."""

    @property
    def step(self) -> Step: ...

    @property
    def accepts(self) -> Codec: ...

    @property
    def version(self) -> str | None: ...

    @property
    def fallback(self) -> str | None:
        """What is said if the run fails or reaches a limit."""


class Rules(TypedDict, total=False):
    description: str
    effect: Effect
    approval: bool | Callable[..., Any]
    expires: float
    once: str | Callable[..., Any]
    guard: Callable[..., Any]
    read_back: bool
    timeout: float
    breaker: Breaker
    polling: bool
    filler: str
    speak: bool
    version: str
    fallback: str


class Options(Rules, total=False):
    name: str
    on_error: OnError


class Tool(Generic[P, R]):
    """A function and what it declares. Calling it calls the function, with none of the rules."""

    def __init__(self, function: "Callable[P, R] | Runnable", /, **options: Unpack[Options]) -> None:
        self.schema: dict[str, Any] | None = None
        self.inner: Runnable | None = None  # the agent, graph or pipeline that it stands for
        if isinstance(function, Tool):
            self.schema, self.inner = function.schema, function.inner
            options = function.options | options
            function = function.function
        elif is_composite(function):
            self.inner = as_runnable(function)
            function = _calling(self.inner, options.get("speak", False))
        if not callable(function):
            raise UsageError(f"{function!r} is not a function, an agent, a graph or a pipeline")
        self.function: Callable[P, R] = function
        self.options: Options = options
        target = unwrap(function)[0]
        own = getattr(target, "__name__", "function")
        own = type(target.__self__).__name__ if own == "__call__" else own.strip("<>")
        self.name = check_name(options.get("name", own))
        self.version, self.fallback = options.get("version"), options.get("fallback")
        self.__doc__ = target.__doc__
        self._circuit = (
            f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', '')}:{self.name}"
        )
        check_options(options)

    @classmethod
    def from_schema(
        cls, name: str, schema: dict[str, Any], function: Callable[..., Any], /, **options: Unpack[Options]
    ) -> "Tool[..., Any]":
        """A tool whose parameters a JSON schema gives. The function gets them as keywords."""
        options["name"] = name
        made = Tool(function, **options)
        made.schema = schema
        return made

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        if instance is None or not inspect.isfunction(self.function):
            return self
        return Tool(self.function.__get__(instance, owner), **self.options)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @cached_property
    def context_name(self) -> str | None:
        return context_parameter(self.function)

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function, self.context_name)

    @property
    def takes_one(self) -> bool:
        """Whether it can be called with one argument beside the context. Annotations are not resolved."""
        try:
            parameters = inspect.signature(self.function).parameters.values()
            inspect.Signature([p for p in parameters if p.name != self.context_name]).bind(None)
        except TypeError:
            return False
        except ValueError:  # a built-in with no signature
            pass
        return True

    def as_step(
        self,
        kind: str,
        codec: Codec,
        unpack: Callable[[Any], Arguments] | None = None,
        effect: Effect = "write",
    ) -> Step:
        """`unpack` turns the step's argument into args and kwargs. Without it, it is the one argument.

        `effect` is for a function that declares none, and needs neither approval nor a business key.
        """
        options = self.options
        gated = options.get("approval") or "once" in options
        action = caller(self.function, self.context_name, unpack)
        default: Effect = "write" if gated else "read" if self.inner else effect
        return Step(
            kind=kind,
            name=self.name,
            action=partial(_spoken, action) if options.get("speak") and not self.inner else action,
            codec=codec,
            effect=options.get("effect", default),
            may_call=self.context_name is not None,
            timeout=options.get("timeout"),
            on_error=options.get("on_error"),
            gates=self._gates(unpack) if gated or "guard" in options or options.get("read_back") else None,
            circuit=self._circuit if kind == "tool" or "breaker" in options else None,
            breaker=options.get("breaker"),
        )

    @cached_property
    def step(self) -> Step:
        """The function as a runnable. Its input is its one argument or, if it has several, a dict of them."""
        count = len(self.signature.parameters)
        unpack = None if count == 1 else (lambda input: ((), input or {})) if count else (lambda _: ((), {}))
        return self.as_step("function", Codec(self.signature.returns()).prepare(), unpack)

    @cached_property
    def accepts(self) -> Codec:
        parameters = self.signature.parameters
        if len(parameters) < 2:
            return Codec(parameters[0].annotation if parameters else Any)
        import typing_extensions as typing  # pydantic takes no other TypedDict before Python 3.12

        fields = {
            p.name: p.annotation if p.default is p.empty else typing.NotRequired[p.annotation]
            for p in parameters
        }
        return Codec(typing.TypedDict(self.name, fields))  # type: ignore[operator]

    def _gates(self, unpack: Callable[[Any], Arguments] | None) -> Gates:
        parameters = [] if self.schema else self.signature.parameters
        names = [*self.schema.get("properties", ())] if self.schema else [p.name for p in parameters]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

        def named(argument: Any) -> dict[str, Any]:
            args, kwargs = unpack(argument) if unpack else ((argument,), {})
            return defaults | dict(zip(names, args, strict=False)) | dict(kwargs)

        def bound(option: str) -> Check | None:
            given = self.options.get(option)
            if not given:
                return None
            if callable(given):
                return caller(given, *self._by_name(given, names, named))
            if given is not True and given not in names:
                raise UsageError(f"{option}={given!r} is not a parameter of {self.name}, which has {names}")
            return caller(
                lambda values: given is True or values[given], None, lambda a: ((named(a),), {}), inline=True
            )

        return Gates(
            guard=bound("guard"),
            approval=bound("approval"),
            once=bound("once"),
            expires=self.options.get("expires", APPROVAL_SECONDS),
            read_back=self.options.get("read_back", False),
        )

    def _by_name(
        self, check: Callable[..., Any], names: list[str], named: Callable[[Any], dict[str, Any]]
    ) -> tuple[str | None, Callable[[Any], Arguments]]:
        """A check takes the arguments that it names, or under one other name, a dict of them all."""
        context = context_parameter(check)
        own = [p for p in inspect.signature(check).parameters.values() if p.name != context]
        if any(p.kind is p.VAR_KEYWORD for p in own):
            return context, lambda argument: ((), named(argument))
        strange = [p.name for p in own if p.name not in names and p.default is p.empty]
        if strange and len(own) == 1:
            return context, lambda argument: ((named(argument),), {})
        if strange:
            raise UsageError(f"a check of {self.name} takes {strange}, but its parameters are {names}")
        wanted = [p.name for p in own if p.name in names]
        return context, lambda argument: ((), {name: named(argument).get(name) for name in wanted})


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(function: Runnable, /, **options: Unpack[Options]) -> Tool[..., Any]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Declare a function's effect and rules, for its use as a tool, a node or a stage."""
    return Tool(function, **options) if function is not None else lambda function: Tool(function, **options)


def is_composite(target: object) -> bool:
    """Whether this is an agent, a graph or a pipeline, and not a function."""
    return not isinstance(target, Tool) and isinstance(getattr(target, "step", None), Step)


def as_runnable(target: Any) -> Runnable:
    if isinstance(target, Tool) or is_composite(target):
        return target  # type: ignore[no-any-return]
    return _plain(target) if inspect.isfunction(target) else Tool(target)


def _calling(inner: Runnable, speak: bool) -> Callable[..., Any]:
    """A function that runs `inner` under itself, so that it can declare what any function can."""

    async def run(ctx: "Context", input: Any) -> Any:
        ctx.speak = speak
        return await ctx.call(inner, input)

    run.__name__ = run.__qualname__ = inner.step.name
    run.__doc__ = getattr(inner, "description", "")
    run.__annotations__ |= {"input": inner.accepts.annotation, "return": inner.step.codec.annotation}
    return run


@lru_cache(maxsize=256)
def _plain(function: Callable[..., Any]) -> Runnable:
    return Tool(function)


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.\- ]{1,128}", name):
        raise UsageError(f"{name!r} cannot be a name: use 1 to 128 letters, digits, spaces and _ - .")
    return name


async def _spoken(action: Callable[["Context", Any], Awaitable[Any]], ctx: "Context", argument: Any) -> Any:
    value = await action(ctx, argument)
    if isinstance(value, str):
        ctx.run.say(ctx.run.spaced(value))
    return value


def check_options(options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise UsageError(
            f"{sorted(unknown)} is not among a tool's options: {sorted(Options.__optional_keys__)}"
        )
    effect = options.get("effect", "write")
    if effect not in ("read", "idempotent", "write"):
        raise UsageError(f'effect={effect!r} is not "read", "idempotent" or "write"')
    if "once" in options and effect != "write":
        raise UsageError(f'once= is for writes, and this has effect="{effect}"')
    for seconds in options.get("timeout", 1), options.get("expires", 1):
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise UsageError(f"timeout= and expires= are seconds above 0, not {seconds!r}")
    check_policy(options.get("on_error"))
