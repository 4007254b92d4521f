"""How a user's function is called: on the loop or in a thread, and with the context if it asks for it."""

import asyncio
import contextvars
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from pyharness.errors import Cancelled, ToolError
from pyharness.kernel.signatures import unwrap

if TYPE_CHECKING:
    from pyharness.kernel.context import Context

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


def caller(
    function: Callable[..., Any],
    context: str | None,
    unpack: Callable[[Any], Arguments] | None = None,
    *,
    inline: bool = False,
) -> Callable[["Context", Any], Awaitable[Any]]:
    """Calls `function` for a step: `async def` on the loop, and `def` in a thread unless `inline`."""
    on_loop = inspect.iscoroutinefunction(unwrap(function)[0]) or inspect.iscoroutinefunction(function)
    if on_loop and context is None and unpack is None:
        return lambda ctx, argument: function(argument)
    first = context is not None and next(iter(inspect.signature(function).parameters)) == context

    def call(ctx: "Context", argument: Any) -> Any:
        args, kwargs = unpack(argument) if unpack else ((argument,), {})
        if context is None:
            return function(*args, **kwargs)
        return function(ctx, *args, **kwargs) if first else function(*args, **kwargs, **{context: ctx})

    def call_unless_cancelled(ctx: "Context", argument: Any) -> Any:
        if ctx.abandoned or ctx.run.ending:
            # After a time-out this settles the write. Otherwise it is no answer, and a resume tries again.
            ctx.running = ctx.error is not None
            raise (ToolError if ctx.running else Cancelled)(f"{ctx.step.name} was cancelled before it began")
        try:
            return call(ctx, argument)
        except StopIteration as error:  # a future cannot carry it
            raise RuntimeError("StopIteration") from error

    async def call_blocking(ctx: "Context", argument: Any) -> Any:
        if inline:
            value = call(ctx, argument)
        else:
            work = ctx.run.host.threads.submit(
                contextvars.copy_context().run, call_unless_cancelled, ctx, argument
            )
            value = await asyncio.wrap_future(work)
        return await value if inspect.isawaitable(value) else value

    return call if on_loop else call_blocking


def with_context(function: Callable[..., Any]) -> Callable[["Context", Any], Awaitable[Any]]:
    """Calls a function of one value, which may also take the context."""
    return caller(function, context_parameter(function))


def context_parameter(function: Callable[..., Any]) -> str | None:
    """The parameter that is annotated as a Context or, with no annotation, is called `ctx`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    for parameter in parameters:
        kind = parameter.annotation
        if isinstance(kind, str):
            found = re.fullmatch(r"['\"]?(pyharness\.)?Context( \| None)?['\"]?", kind) is not None
        else:
            found = "pyharness.kernel.context.Context" in repr(kind)
        if found or (parameter.name == "ctx" and kind is parameter.empty):
            return parameter.name
    return None
