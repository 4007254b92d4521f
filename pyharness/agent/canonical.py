"""One spelling for equivalent arguments, and different spellings for all others.

Approvals and the search for duplicate writes rest on it. So it reads the validated values themselves:
a class's own serializer may round, mask or leave out what tells two calls apart.
"""

import dataclasses
import hashlib
import json
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def spell(value: Any, sent: Any) -> str:
    """Compact JSON for a validated value. `sent` is the plain data that it was made from."""
    if isinstance(value, Enum):
        return spell(value.value, sent)
    if isinstance(value, float) and abs(value) < float("inf"):
        return str(int(value)) if value.is_integer() else repr(value)
    if value is None or isinstance(value, str | int):
        return _text(value)
    if isinstance(value, Decimal):
        digits = f"{value:f}" if value else "0"  # normalize() would round to the context's precision
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return digits if value is sent else f'"{digits}"'
    if isinstance(value, Mapping):
        keys = sorted(((spell(key, None), key) for key in value), key=lambda pair: pair[0])
        return _object({name: spell(value[key], _part(sent, key)) for name, key in keys})
    if isinstance(value, list | tuple | deque):
        return f"[{','.join(spell(item, _part(sent, i)) for i, item in enumerate(value))}]"
    if isinstance(value, set | frozenset):
        return f"[{','.join(sorted(spell(item, sent) for item in value))}]"
    if hasattr(value, "get_secret_value"):
        return f'"sha256:{hashlib.sha256(spell(value.get_secret_value(), sent).encode()).hexdigest()}"'
    if getattr(value, "__pydantic_root_model__", False):
        return spell(value.root, sent)
    fields = getattr(type(value), "__pydantic_fields__", None)
    if fields is None and dataclasses.is_dataclass(value):
        fields = {field.name: field for field in dataclasses.fields(value) if field.init}
    if fields is not None:
        declared = spell_fields({name: getattr(value, name) for name in fields}, fields, sent)
        extra = spell(getattr(value, "__pydantic_extra__", None) or {}, sent)
        return f"{{{','.join(filter(None, (declared[1:-1], extra[1:-1])))}}}"

    from pydantic_core import PydanticSerializationError, to_json

    try:
        # An iterator would be used up by reading it.
        return (
            spell(sent, sent)
            if hasattr(value, "__next__")
            else to_json(value, inf_nan_mode="strings").decode()
        )
    except PydanticSerializationError:  # a sentinel default, or an object that a validator made
        return spell(sent, sent)


def spell_fields(values: Mapping[str, Any], fields: Mapping[str, Any], sent: Any) -> str:
    """An object with its declared fields first and in order, under the names that the model knows."""
    parts = {}
    for name in [*(name for name in fields if name in values), *sorted(values.keys() - fields.keys())]:
        field = fields.get(name)
        alias = getattr(field, "validation_alias", None)
        key = alias if isinstance(alias, str) else name
        # A fresh id or time would make the same call look new, on a resume too.
        made = (
            callable(getattr(field, "default_factory", None)) and isinstance(sent, dict) and key not in sent
        )
        if not (made and values[name]) or (alias and key != alias):
            parts[_text(key)] = spell(values[name], _part(sent, key))
    return _object(parts)


def _object(parts: dict[str, str]) -> str:
    pairs = (f"{key if key[0] == chr(34) else _text(key)}:{value}" for key, value in parts.items())
    return f"{{{','.join(pairs)}}}"


def _part(sent: Any, key: Any) -> Any:
    if isinstance(sent, dict):
        return sent.get(key if isinstance(key, str) else str(key))
    return sent[key] if isinstance(sent, list) and isinstance(key, int) and 0 <= key < len(sent) else None
