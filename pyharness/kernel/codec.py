"""Values to JSON and back, through their declared types. Stored data never names code to run."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic_core import PydanticSerializationError, ValidationError, from_json, to_json

from pyharness.errors import Unstorable, UsageError

MAX_VALUE = 16 << 20
Mask = Callable[[str], str]
# A string, or a whole number that is long enough to be a card's.
_JSON_TEXT = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|(?<![\d.-])\d{13,}(?![\d.eE])')


def encode(value: object) -> bytes:
    """Any value that has a JSON form. Its type is not kept."""
    try:
        return _limited(to_json(value, inf_nan_mode="strings", bytes_mode="base64"))
    except (PydanticSerializationError, ValueError, RecursionError) as error:
        raise _unstorable(error) from error


def masked(data: bytes, mask: Mask) -> bytes:
    """JSON with `mask` applied to every string and long number in it, also within strings that hold JSON."""

    def replace(match: re.Match[bytes]) -> bytes:
        if match[0].isdigit():
            text = mask(match[0].decode())
            return match[0] if text.encode() == match[0] else to_json(text)
        text = from_json(match[0])
        if text.startswith(("{", "[")) and _is_json(text):
            return to_json(masked(text.encode(), mask).decode())
        return to_json(mask(text))

    return _JSON_TEXT.sub(replace, data)


class Codec:
    """Stores the values of one type. With no type, they must be plain JSON data."""

    derived = False  # whether the value is left out of the journal, as the step's children give it again

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation

    def store(self, value: Any, argument: Any) -> tuple[Any, bytes]:
        """A step's output as its caller gets it, and as the journal holds it."""
        value = self.check(value)
        data = self.dump(value)
        if self.annotation is Any and not isinstance(value, str | int | None) and from_json(data) != value:
            raise Unstorable(
                f"a {type(value).__name__} with no declared type would come back from the store changed: "
                "annotate the function's return type"
            )
        return value, data

    def restore(self, data: bytes, argument: Any) -> Any:
        """What `store` gave its caller, from what the journal holds."""
        return None if data == b"null" else self.load(data)

    def ignored(self, argument: Any) -> tuple[Any, bytes]:
        """As `store`, for a step whose failure is ignored."""
        return None, b"null"

    def check(self, value: Any) -> Any:
        """The value as its declared type has it."""
        if self.annotation is Any or (self.annotation is str and type(value) is str):
            return value
        try:
            return self._adapter.validator.validate_python((value,))[0]
        except ValidationError as error:
            raise self._misfit(error) from error

    def dump(self, value: Any) -> bytes:
        if self.annotation is Any or self.annotation is str:
            return encode(value)
        try:
            data: bytes = self._adapter.serializer.to_json((value,), by_alias=True, round_trip=True)
        except (PydanticSerializationError, ValueError, RecursionError) as error:
            raise _unstorable(error) from error
        return _limited(data[1:-1])

    def load(self, data: bytes) -> Any:
        if self.annotation is Any:
            return from_json(data)
        try:
            return self._adapter.validator.validate_json(b"[%b]" % data)[0]
        except ValidationError as error:
            raise self._misfit(error) from error

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        config = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")
        try:
            # Inside a tuple, because a class at the top would take no configuration.
            return TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]
        except PydanticUserError as error:
            raise UsageError(
                f"{self.annotation!r} cannot be stored: use JSON types, dataclasses or pydantic models"
            ) from error

    def _misfit(self, error: ValidationError) -> Unstorable:
        first = error.errors(include_input=False)[0]
        field = ".".join(map(str, first["loc"][1:]))
        name = self.annotation.__name__ if isinstance(self.annotation, type) else self.annotation
        return Unstorable(f"the value is not a valid {name}: {field + ': ' if field else ''}{first['msg']}")


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True


def _limited(data: bytes) -> bytes:
    if len(data) > MAX_VALUE:
        raise Unstorable(
            f"the value takes {len(data):,} bytes and the limit is {MAX_VALUE:,}: "
            "keep it elsewhere and return a reference or a part"
        )
    return data


def _unstorable(error: Exception) -> Unstorable:
    return Unstorable(f"the value cannot be stored ({error}): use JSON types, dataclasses or pydantic models")
