"""Read the arguments that a model wrote, against the JSON schema that it was shown.

No digit is lost, and only slips with one possible meaning are mended: a value sent as a string of
JSON, a whole number sent for a string, and null sent for something that may be left out.
"""

import json
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pyharness.agent.json_schema import Schema, resolve
from pyharness.errors import ToolError

Path = tuple[str | int, ...]
Problem = tuple[Path, str]

MAX_DEPTH = 64
_TOO_DEEP = f"The arguments are nested more than {MAX_DEPTH} levels deep. Send something flatter."
_TYPES = {type(None): "null", bool: "boolean", int: "integer", Decimal: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
_BOUNDS: dict[str, tuple[tuple[type, ...], Callable[[Any, Any], object]]] = {
    "minimum": ((int, Decimal), operator.ge),
    "maximum": ((int, Decimal), operator.le),
    "exclusiveMinimum": ((int, Decimal), operator.gt),
    "exclusiveMaximum": ((int, Decimal), operator.lt),
    "minLength": ((str,), lambda text, limit: len(text) >= limit),
    "maxLength": ((str,), lambda text, limit: len(text) <= limit),
    "minItems": ((list,), lambda items, limit: len(items) >= limit),
    "maxItems": ((list,), lambda items, limit: len(items) <= limit),
    "pattern": ((str,), lambda text, pattern: re.search(pattern, text)),
}


def read(arguments: str | bytes, schema: Schema, *, typed: bool) -> dict[str, Any]:
    """The arguments as plain data that fits the schema, or a `ToolError` for the model.

    `typed` says that pydantic made the schema and validates next.
    """
    try:
        value = _parse(arguments.strip() or "{}")
    except RecursionError:
        raise ToolError(_TOO_DEEP) from None
    except ValueError as error:
        text = arguments if isinstance(arguments, str) else arguments.decode(errors="replace")
        raise ToolError(
            f"The arguments are not valid JSON ({_short(str(error))}). Send one JSON object. "
            f"You sent: {_short(text, 200)}"
        ) from None
    reader = _Reader(schema, typed)
    try:
        fitted: dict[str, Any] = reader.fit(value, schema, ())
    except RecursionError:
        raise ToolError(_TOO_DEEP) from None
    if reader.problems:
        raise refusal(reader.problems)
    return fitted


def refusal(problems: Iterable[Problem]) -> ToolError:
    lines = [
        f"{_short('.'.join(map(str, path))) or 'arguments'}: {_short(why, 300)}" for path, why in problems
    ]
    more = f"; and {len(lines) - 5} more" if len(lines) > 5 else ""
    return ToolError(f"Invalid arguments. {'; '.join(lines[:5])}{more}. Correct them and call again.")


def _short(text: str, limit: int = 80) -> str:
    return text[:limit].encode(errors="replace").decode() + "…" * (len(text) > limit)


def _number(text: str) -> Decimal:
    with suppress(ArithmeticError):
        if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 308:
            return number
    raise ValueError(f"{text} is not a number in range")


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_number, strict=False)


def _parse(text: str | bytes) -> Any:
    return _DECODER.decode(text if isinstance(text, str) else text.decode())


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)


class _Reader:
    def __init__(self, root: Schema, typed: bool) -> None:
        self.root = root
        self.typed = typed
        self.problems: list[Problem] = []
        self.mended = 0
        # Without this, a recursive union would take time exponential in the depth.
        self.chosen: dict[tuple[int, Path], tuple[Any, list[Problem], int]] = {}

    def fit(self, value: Any, schema: Schema | bool, path: Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise ToolError(_TOO_DEEP)
        if isinstance(schema, bool):
            return self.fit(value, {}, path) if schema else self._refuse(path, "not allowed")
        if "$ref" in schema:
            beside = {key: part for key, part in schema.items() if key != "$ref"}
            return self.fit(value, resolve(self.root, schema["$ref"]) | beside, path)
        if type(value) is float:  # it has been through another part of an allOf or anyOf
            value = Decimal(repr(value))
        if types := schema.get("type"):
            types = [types] if isinstance(types, str) else types
            sent, value = value, self._convert(value, types)
            if value is NotImplemented:
                return self._refuse(path, f"expected {' or '.join(types)}, got {_short(_show(sent))}")
        self._check(value, schema, path)
        if type(value) is dict:
            value = self._object(value, schema, path)
        elif type(value) is list:
            first, rest = schema.get("prefixItems", []), schema.get("items", True)
            if isinstance(rest, list):  # how drafts before 2020 write a tuple
                first, rest = rest, True
            value = [
                self.fit(v, first[i] if i < len(first) else rest, (*path, i)) for i, v in enumerate(value)
            ]
        elif type(value) is Decimal:
            value = self._fraction(value, schema)
        for part in schema.get("allOf", ()):
            value = self.fit(value, part, path)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            value = self._choose(value, options, path)
        return value

    def _refuse(self, path: Path, why: str) -> None:
        self.problems.append((path, why))

    def _convert(self, value: Any, types: list[str]) -> Any:
        """The value as one of these types, or NotImplemented."""
        kind = _TYPES[type(value)]
        if kind in types or (kind == "integer" and "number" in types and abs(value) < 1e308):
            return value
        if kind == "number" and "integer" in types and value == int(value):
            return int(value)
        self.mended += 1
        if kind == "integer" and "string" in types:
            return str(value)
        if kind == "string":
            with suppress(ValueError):
                if not isinstance(inner := _parse(value), str):
                    return self._convert(inner, types)
        return NotImplemented

    def _fraction(self, number: Decimal, schema: Schema) -> float | Decimal | str:
        if schema.get("format") == "decimal" and self.typed and repr(float(number)) != str(number):
            return str(number)  # pydantic would read a JSON number through a float
        return float(number) if Decimal(repr(float(number))) == number else number

    def _check(self, value: Any, schema: Schema, path: Path) -> None:
        if allowed := [schema["const"]] if "const" in schema else schema.get("enum"):
            plain = float(value) if type(value) is Decimal else value
            if not any(plain == one and (type(plain) is bool) == (type(one) is bool) for one in allowed):
                self._refuse(path, f"expected one of {_show(allowed)}")
        if schema.get("format") in ("date", "date-time") and re.fullmatch(r"[+-]?[\d.]+", str(value)):
            # Pydantic would take "20260301" for a count of seconds.
            self._refuse(path, f"expected a {schema['format']} that begins YYYY-MM-DD")
        for key in () if self.typed else sorted(schema.keys() & _BOUNDS.keys()):
            types, holds = _BOUNDS[key]
            limit = Decimal(repr(schema[key])) if type(schema[key]) is float else schema[key]
            with suppress(re.error):  # a pattern in a dialect that Python lacks is left to the tool
                if type(value) in types and type(limit) is not bool and not holds(value, limit):
                    self._refuse(path, f"must respect {key} {limit}")

    def _object(self, value: dict[str, Any], schema: Schema, path: Path) -> dict[str, Any]:
        properties, required = schema.get("properties", {}), schema.get("required", ())
        # JSON Schema lets unknown keys in, but a function would choke on them and a model class drop them.
        closed = "properties" in schema and (self.typed or schema is self.root)
        closed = closed and not schema.keys() & {"allOf", "anyOf", "oneOf"}
        others = "patternProperties" in schema or schema.get("additionalProperties", not closed)
        fitted = {}
        for key, item in value.items():
            if key not in properties and key not in required and others is False:
                self._refuse((*path, key), f"unknown key (known: {', '.join(properties) or 'none'})")
                continue
            before = len(self.problems)
            fitted[key] = self.fit(item, properties.get(key, others or True), (*path, key))
            if item is None and len(self.problems) > before and key in properties and key not in required:
                del self.problems[before:], fitted[key]
        self.problems += [((*path, key), "missing") for key in required if key not in value]
        return fitted

    def _choose(self, value: Any, options: list[Schema], path: Path) -> Any:
        """Fit the option that needs the least mending or, if none will do, that comes closest."""
        if (id(options), path) not in self.chosen:
            problems, mended, attempts = self.problems, self.mended, []
            for option in options:
                self.problems, self.mended = [], 0
                attempts.append((self.fit(value, option, path), self.problems, self.mended))
            self.problems, self.mended = problems, mended
            self.chosen[id(options), path] = min(
                attempts, key=lambda it: (any(at == path for at, _ in it[1]), len(it[1]), it[2])
            )
        value, problems, mended = self.chosen[id(options), path]
        self.problems += problems
        self.mended += mended
        return value
