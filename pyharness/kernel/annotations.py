"""What a declared type says of its values, and whether two values are the same down to their types."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from pyharness.errors import Unstorable, UsageError

Form: TypeAlias = tuple[Any, Any]
_CHANGED = "", "would come back changed"
_EXACT = frozenset((str, int, bool, NoneType))
_SCALARS = (str, int, float, bool)
_FROZEN = (*_SCALARS, NoneType, None, bytes, Decimal, UUID, date, datetime, time, timedelta)


def is_model(kind: Any) -> bool:
    """Without importing pydantic, which is slow."""
    main = sys.modules.get("pydantic.main")
    return main is not None and isinstance(kind, type) and issubclass(kind, main.BaseModel)


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_model(kind))


def is_frozen_record(kind: Any) -> bool:
    if is_model(kind):
        return bool(kind.model_config.get("frozen"))
    return is_record(kind) and bool(kind.__dataclass_params__.frozen)


def field_types(record: Any) -> dict[str, Any]:
    """The declared type of each field of a dataclass or a model, with its constraints."""
    if is_model(record):
        record.model_rebuild(raise_errors=False)
        return {name: field.rebuild_annotation() for name, field in record.model_fields.items()}
    try:
        hints = get_type_hints(record, localns={record.__name__: record}, include_extras=True)
    except Exception as error:
        raise UsageError(
            f"the field types of {record.__name__} cannot be resolved ({error}): "
            "define or import them at the top of the module"
        ) from error
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


def is_frozen(kind: Any, within: tuple[type, ...] = ()) -> bool:
    """Whether no value of this type can be changed in place, at any depth."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return is_frozen(arguments[0], within)
    if origin in (tuple, frozenset, Union, UnionType):
        return bool(arguments) and all(each is ... or is_frozen(each, within) for each in arguments)
    if is_frozen_record(kind) and kind not in within:
        if is_model(kind) and kind.model_config.get("extra") == "allow":
            return False
        try:
            return all(is_frozen(each, (*within, kind)) for each in field_types(kind).values())
        except UsageError:
            return False
    is_enum = isinstance(kind, type) and issubclass(kind, Enum)
    return origin is Literal or is_enum or kind in _FROZEN or kind in within


def plain_form(kind: Any, within: tuple[type, ...] = ()) -> Form | None:
    """The type as `Plain` takes it, if it has no constraint, validator or conversion anywhere."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any or kind in _SCALARS:
        return "json" if kind is Any else kind.__name__, None
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        name, inner = "optional", arguments[arguments[0] is NoneType]
    elif origin is list or (origin is tuple and arguments[1:] == (...,)):
        name, inner = origin.__name__, arguments[0] if arguments else Any
    elif origin is dict and arguments[:1] in ((), (str,)):
        name, inner = "dict", arguments[1] if arguments else Any
    else:
        return _record_form(kind, within) if _is_plain_record(kind) and kind not in within else None
    form = plain_form(inner, within)
    return form and (name, form)


def _is_plain_record(kind: Any) -> bool:
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return False
    fields = dataclasses.fields(kind)
    ours = [kind, *(type(field.default) for field in fields)]
    extras = [type(value) for base in kind.__mro__ for value in vars(base).values()]
    return (
        not hasattr(kind, "__post_init__")
        and len(fields) == len(kind.__dataclass_fields__)
        and all(field.init and not field.metadata for field in fields)
        and not any("pydantic" in name for name in dir(kind))
        and not any(each.__module__.startswith("pydantic") for each in ours + extras)
    )


def _record_form(record: type, within: tuple[type, ...]) -> Form | None:
    try:
        forms = {name: plain_form(kind, (*within, record)) for name, kind in field_types(record).items()}
    except UsageError:
        return None
    return (record, list(forms.items())) if all(forms.values()) else None


def difference(given: Any, back: Any, convert: Callable[[Any, Any], Any]) -> tuple[str, str] | None:
    """Where and how `back` is not what was `given`. No value is shown, as it may be a secret.

    Nothing checks a dataclass when it is made, so a field may hold 0 for a float. `convert(type, value)`
    gives such a field as its declared type has it.
    """
    kind = type(given)
    if kind is not type(back):
        return "", f"is a {kind.__name__} and would come back as a {type(back).__name__}"
    if (parts := _parts(given)) is None:
        same = str(given) == str(back) if kind in (float, Decimal) else given == back
        return None if same else _CHANGED
    others = _parts(back) or {}
    if parts.keys() != others.keys():
        return "", "has a key or a member that would come back changed"
    for key, part in parts.items():
        other = others[key]
        if type(part) is type(other) in _EXACT and part == other:
            continue
        found = difference(part, other, convert)
        if found and is_record(kind) and key in (declared := field_types(kind)):
            found = difference(convert(declared[key], part), other, convert)
        if found:
            return _path(key, found[0]), found[1]
    return None


def culprit(value: Any, encode: Callable[[Any], object], depth: int = 8) -> str:
    """The path to the first part of `value` that has no JSON form."""
    for key, part in (_parts(value) or {}).items() if depth else ():
        try:
            encode(part)
        except Unstorable:
            return _path(key, culprit(part, encode, depth - 1))
    return ""


def _path(key: Any, rest: str) -> str:
    return f"{key if isinstance(key, str | int) else '[…]'}.{rest}".rstrip(".")


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds. A key or a member goes with its type, unless that is `str`."""
    if (names := _field_names(type(value))) is not None:  # type: ignore[arg-type]
        fields = {name: getattr(value, name, None) for name in names}
        for hidden in ("__pydantic_extra__", "__pydantic_private__"):
            fields.update(getattr(value, hidden, None) or ())
        return fields
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return {key if type(key) is str else (type(key), key): part for key, part in value.items()}
    if isinstance(value, set | frozenset):
        return {(type(member), member): member for member in value}
    return None


@lru_cache(maxsize=256)
def _field_names(kind: Any) -> list[str] | None:
    if is_model(kind):
        return [*kind.model_fields]
    return [field.name for field in dataclasses.fields(kind)] if is_record(kind) else None
