"""What a Python callable says of itself: its parameters, their types, and its docstring."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any, get_type_hints

from pyharness.errors import UsageError

_LISTS = "args|arguments|parameters|params|keyword args|keyword arguments|other parameters"
_OTHERS = "returns?|yields?|raises|examples?|attributes|see also"
_HEADING = rf"(?im)^(?:({_LISTS})|{_OTHERS})(?::[ \t]*$|[ \t]*\n-{{3,}}[ \t]*$)"
_SPHINX = r"(?m)^:(?:(?:param|parameter|arg|argument|keyword) (?:[^:\n]* )?(\w+)|[\w ]+):(?!`)(.*(?:\n +.*)*)"


class Signature:
    """The parameters that a model may fill in: not `skip`, and not those that a partial has bound."""

    def __init__(self, function: Callable[..., Any], skip: str | None) -> None:
        target, bound = unwrap(function)
        self.name: str = getattr(target, "__qualname__", repr(target))
        try:
            declared = _signature(function).parameters
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name} has no signature to read: wrap it in a function") from error
        named = [p for p in declared.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if len(named) < len(declared) and all(p.name == skip for p in named):
            raise UsageError(
                f"{self.name} takes only *args or **kwargs: name its parameters, "
                "use functools.wraps in its decorator, or give the tool a JSON schema"
            )
        if any(p.name == skip and p.kind is p.POSITIONAL_ONLY for p in named):
            raise UsageError(f"{self.name} gets its context by name: move `{skip}` after the `/`")
        self._returns = _signature(function).return_annotation
        self.namespace = _namespace(target)
        self.parameters = [self._resolve(p) for p in named if p.name != skip and p.name not in bound]
        if "__doc__" in getattr(function, "__dict__", ()):
            target = function
        elif inspect.ismethod(target) and target.__name__ == "__call__" and not target.__doc__:
            target = target.__self__
        self.description, self.described = _read_docstring(inspect.getdoc(target) or "")

    def returns(self) -> Any:
        returned = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=self._returns)
        return self._resolve(returned).annotation

    def _resolve(self, parameter: inspect.Parameter) -> inspect.Parameter:
        # One at a time, as the return type and the hidden parameters need not exist at run time.
        if parameter.annotation is parameter.empty:
            return parameter.replace(annotation=Any)
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            hints = get_type_hints(holder, {}, self.namespace, include_extras=True)
        except Exception as error:
            raise UsageError(
                f"the type of `{parameter.name}` in {self.name} cannot be resolved ({error}): "
                "define or import it at the top of the module, outside `if TYPE_CHECKING`"
            ) from error
        return parameter.replace(annotation=hints["it"])


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # annotations are lazy, and may name what is not imported
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:  # noqa: RET505
        return inspect.signature(function)


def unwrap(function: Any) -> tuple[Any, set[str]]:
    """The function under any partials, decorators and callable objects, and the keywords bound on the way."""
    bound: set[str] = set()
    while True:
        if isinstance(function, partial):
            bound.update(function.keywords)
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and not (inspect.isroutine(function) or inspect.isclass(function)):
            function = function.__call__
        else:
            return function, bound


def _namespace(target: Any) -> dict[str, Any]:
    """The names that the target's annotations could see where it was defined, as far as they survive."""
    module = sys.modules.get(getattr(target, "__module__", ""))
    names = dict(getattr(target, "__globals__", None) or getattr(module, "__dict__", {}))
    qualname = getattr(target, "__qualname__", "")
    scopes = []
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        ours = frame.f_globals.get("__name__") == names.get("__name__")
        if ours and qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            scopes.append(frame.f_locals)
    for scope in reversed(scopes):
        names.update(scope)
    if inspect.ismethod(target):
        owner = target.__self__ if inspect.isclass(target.__self__) else type(target.__self__)
        for base in reversed(owner.__mro__):
            names.update({name: value for name, value in vars(base).items() if inspect.isclass(value)})
    return names


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The prose of a Google, NumPy or Sphinx docstring, and what it says of each parameter."""
    described = {name: words for name, words in re.findall(_SPHINX, text) if name}
    prose, *sections = re.split(_HEADING, re.sub(_SPHINX, "", text))
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        # A note or a warning after a section is still for the model to read.
        after = r"(?m)^(?=\S)" if re.match(r"\n+ ", body) else r"(?m)^(?=\w+\n---)"
        body, *notes = re.split(after, body, maxsplit=1)
        prose = "\n\n".join([prose.strip(), *notes])
        if not heading:
            continue
        numpy = re.search(rf"(?m)^{heading}[ \t]*\n---", text)
        # An entry is a line and the lines indented under it.
        for _, line, more in re.findall(r"(?m)^( *)(\S.*)((?:\n+\1 +\S.*)*)", body):
            if entry := re.match(r"(\w+(?:, *\w+)*) *(?:\(.*?\) *)?(?::(.*)|$)", line):
                words = more if numpy else (entry[2] or "") + more
                described.update(dict.fromkeys(re.findall(r"\w+", entry[1]), words))
    return prose.strip(), {name: " ".join(words.split()) for name, words in described.items()}
