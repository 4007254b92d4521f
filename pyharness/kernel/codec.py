"""Values to JSON and back, through their declared types. Stored data never names code to run."""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, Self

from pydantic_core import PydanticSerializationError, ValidationError, from_json, to_json

from pyharness._core import Plain
from pyharness.errors import HarnessError, Unstorable, UsageError
from pyharness.kernel.annotations import culprit, difference, plain_form

MAX_VALUE = 16 << 20
Mask = Callable[[str], str]
_REMEDY = "declare its exact type, and keep secrets and live objects in deps="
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
    """Stores the values of one type. With no type, they must be plain JSON data.

    What it stores comes back equal and of the same type. Anything else is refused by field name.
    """

    derived = False  # whether the value is left out of the journal, as the step's children give it again
    unstated: Any = None  # the result of a write that is said to have happened, if none is given

    def __init__(self, annotation: Any = Any, field: str = "") -> None:
        self.annotation, self.field = annotation, field

    def store(self, value: Any, argument: Any) -> tuple[Any, bytes]:
        """A step's output as its caller gets it, and as the journal holds it."""
        if self.plain is not None and (data := self.plain.dump(value)) is not None:
            return value, _limited(data, self.field)
        value = self.check(value)
        try:
            return self._round_trip(value, by_alias=True)
        except Unstorable:  # a field may be written under one alias and read under another
            return self._round_trip(value, by_alias=False)

    def restore(self, data: bytes, argument: Any) -> Any:
        """What `store` gave its caller, from what the journal holds."""
        return None if data == b"null" else self.load(data)

    def given(self, value: Any, argument: Any) -> tuple[Any, bytes]:
        """As `store`, for a value that a policy or a person gave in the step's place."""
        return (None, b"null") if value is None else self.store(value, argument)

    def ignored(self, argument: Any) -> tuple[Any, bytes]:
        """As `store`, for a step whose failure is ignored."""
        return None, b"null"

    def check(self, value: Any) -> Any:
        """The value as its declared type has it."""
        if self.annotation is Any or type(value) is self.annotation in (str, int):
            return value
        try:
            return self._adapter.validator.validate_python((value,), by_name=True)[0]
        except ValidationError as error:
            raise self._misfit(error) from None

    def dump(self, value: Any) -> bytes:
        return encode(value) if self.annotation is Any else Codec.store(self, value, None)[1]

    def load(self, data: bytes) -> Any:
        if self.annotation is Any:
            return from_json(data)
        if self.annotation in (str, int, bool) and type(value := from_json(data)) is self.annotation:
            return value
        try:
            return self._adapter.validator.validate_json(b"[%b]" % data, by_name=True)[0]
        except ValidationError as error:
            raise self._misfit(error) from None

    def prepare(self) -> Self:
        """Refuse a type that cannot be stored now, and not after a step has run."""
        if self.plain is None:
            _ = self._adapter
        return self

    @cached_property
    def plain(self) -> Plain | None:
        form = plain_form(self.annotation)
        return Plain(form) if form else None

    def _round_trip(self, value: Any, *, by_alias: bool) -> tuple[Any, bytes]:
        """The caller gets the copy that was read back, so that a run and its resume see the same."""
        try:
            data = self._adapter.serializer.to_json(
                (value,), by_alias=by_alias, round_trip=True, warnings=False
            )
            data = _limited(data[1:-1], self.field)
            back = self.load(data)
            found = difference(value, back, _converted)
        except (PydanticSerializationError, ValueError, TypeError, RecursionError) as error:
            if isinstance(error, UsageError):
                raise
            raise _unstorable(error, self._place(culprit(value, encode))) from error
        if found:
            raise Unstorable(
                f"{self._place(found[0])} {found[1]} from the store: "
                + ("annotate it with its type" if self.annotation is Any else _REMEDY)
            )
        return back, data

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        config = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")
        try:
            # Inside a tuple, because a class at the top would take no configuration.
            return TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]
        except PydanticUserError as error:
            if error.code == "typed-dict-version":
                raise UsageError(
                    f"{self._type_name} cannot be stored: on Python 3.11, use typing_extensions.TypedDict"
                ) from error
            raise UsageError(
                f"{self._place('')} cannot be stored as a {self._type_name}: "
                "use JSON types, dataclasses or pydantic models"
            ) from error

    @property
    def _type_name(self) -> str:
        return self.annotation.__name__ if isinstance(self.annotation, type) else str(self.annotation)

    def _place(self, path: str) -> str:
        path = ".".join(filter(None, (self.field, path)))
        return f"the field {path}" if path else "the value"

    def _misfit(self, error: ValidationError) -> Unstorable:
        """The error itself is dropped, as it quotes the value."""
        first = error.errors(include_input=False)[0]
        path = ".".join(map(str, first["loc"][1:]))
        return Unstorable(
            f"{self._place('')} is not a valid {self._type_name}: {path + ': ' if path else ''}{first['msg']}"
        )


def _converted(annotation: Any, value: Any) -> Any:
    try:
        return _codec_of(annotation).check(value)
    except (HarnessError, TypeError):
        return value


@lru_cache(maxsize=256)
def _codec_of(annotation: Any) -> Codec:
    return Codec(annotation)


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True


def _limited(data: bytes, field: str = "") -> bytes:
    if len(data) > MAX_VALUE:
        raise Unstorable(
            f"the {'field ' + field if field else 'value'} takes {len(data):,} bytes "
            f"and the limit is {MAX_VALUE:,}: keep it elsewhere and return a reference or a part"
        )
    return data


def _unstorable(error: Exception, place: str = "the value") -> Unstorable:
    return Unstorable(f"{place} cannot be stored ({error}): use JSON types, dataclasses or pydantic models")
