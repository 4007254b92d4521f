"""Where the parameters of a stage, a condition or a transform get their values."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pyharness.errors import UsageError

INPUT = "input"  # the name of the run's input
Given = str | Callable[..., Any]


class Source:
    """A value made from the outputs so far: "stage", "stage.field", or a function of stages by name."""

    def __init__(self, given: Given, stages: Collection[str], owner: str) -> None:
        self._function = None if isinstance(given, str) else given
        self.fields: list[str] = []
        if isinstance(given, str):
            name, *self.fields = [given] if given in stages else given.split(".")
            self.names = [name]
        else:
            parameters = inspect.signature(given).parameters.values()
            named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            self.names = [p.name for p in named if p.default is p.empty or p.name in stages]
        if unknown := [name for name in self.names if name not in stages and name != INPUT]:
            raise UsageError(f"{owner} uses {unknown[0]!r}, which is neither a stage nor `input`")
        self.whole = given if isinstance(given, str) and not self.fields else None

    def get(self, output: Callable[[str], Any]) -> Any:
        """A stage that has no output counts as None, and so does any field of it."""
        if self._function is not None:
            return self._function(**{name: output(name) for name in self.names})
        value = output(self.names[0])
        for field in self.fields:
            if value is not None:
                value = value[field] if isinstance(value, Mapping) else getattr(value, field)
        return value


def bind(
    name: str,
    parameters: list[inspect.Parameter],
    after: list[str],
    inputs: Mapping[str, Given],
    stages: Collection[str],
) -> dict[str, Source]:
    """Each parameter's source. One with a default may have none."""
    own = [parameter.name for parameter in parameters]
    if strange := [parameter for parameter in inputs if parameter not in own]:
        raise UsageError(f"inputs= of {name} has {strange[0]!r}, but its parameters are {own}")
    given = {each: each for each in own if each in after or each == INPUT} | dict(inputs)
    free = [p for p in parameters if p.name not in given]
    unbound = [p.name for p in free if p.default is p.empty]
    if not after and len(unbound) < 2 and (unbound or (free and not given)):
        first = unbound[0] if unbound else free[0].name
        if first not in stages or first == name:
            given[first], unbound = INPUT, []
    if unbound:
        raise UsageError(
            f"nothing gives {name} its parameter {unbound[0]!r}: name it after a stage in after={after}, "
            f"or map it with inputs={{{unbound[0]!r}: ...}}"
        )
    return {each: Source(given[each], stages, name) for each in own if each in given}
