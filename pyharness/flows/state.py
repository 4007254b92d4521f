"""A graph's state, stored field by field so that a change costs what it changed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn, get_args, get_origin

from pydantic_core import from_json

from pyharness.errors import Unstorable, UsageError
from pyharness.kernel.annotations import field_types, is_frozen, is_frozen_record, is_model
from pyharness.kernel.codec import MAX_VALUE, Codec, encode


class Field(Codec):
    """`Machine` reads these attributes."""

    def __init__(self, name: str, annotation: Any) -> None:
        super().__init__(annotation, name)
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        sequence = origin is list or (origin is tuple and arguments[1:] == (...,))
        self.name, self.frozen = name, is_frozen(annotation)
        self.grows = sequence or origin is dict
        self.frozen_items = sequence and bool(arguments) and is_frozen(arguments[0])
        self.prepare()


class States(Codec):
    """Whole states. A dict of fields stands for the state that has them."""

    def __init__(self, kind: Any) -> None:
        if not is_frozen_record(kind):
            raise UsageError(f"a state must be a frozen dataclass or a frozen pydantic model, not {kind!r}")
        self._is_model = is_model(kind)
        if self._is_model and (kind.__private_attributes__ or kind.model_config.get("extra") == "allow"):
            hidden = ", ".join(kind.__private_attributes__) or 'extra="allow"'
            raise UsageError(f"{kind.__name__} has {hidden}, which cannot be stored: declare plain fields")
        super().__init__(kind)
        self.fields = [Field(name, annotation) for name, annotation in field_types(kind).items()]
        self._named = {field.name: field for field in self.fields}
        self._late = [] if self._is_model else [f.name for f in dataclasses.fields(kind) if not f.init]
        self._simple = self.plain is not None and not hasattr(kind, "__slots__")

    def store(self, value: Any, argument: Any) -> tuple[Any, bytes]:
        state, parts, changes = self.check({} if value is None else value), [], {}
        if self.plain is not None and (data := self.plain.dump(state)) is not None and len(data) <= MAX_VALUE:
            return state, data
        for field in self.fields:
            given = getattr(state, field.name)
            checked, data = field.store(given, None)
            parts.append(b'"%b":%b' % (field.name.encode(), data))
            if checked is not given:
                changes[field.name] = checked
        return self.merge(state, changes) if changes else state, b"{%b}" % b",".join(parts)

    def check(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return super().check(self._known(value))
        return value if type(value) is self.annotation else self.refuse(value)

    def dump(self, value: Any) -> bytes:
        return self.store(value, None)[1]

    def load(self, data: bytes) -> Any:
        """A state or, if some fields are missing, a dict of the others."""
        stored = from_json(data)
        if not isinstance(stored, dict):
            self.refuse(stored)
        fields = {name: self._named[name].load(encode(part)) for name, part in self._known(stored).items()}
        return self._make(fields) if len(fields) == len(self.fields) else fields

    def restore(self, data: bytes, argument: Any) -> Any:
        return self.check(self.load(data))

    def merge(self, state: Any, changes: Mapping[str, Any]) -> Any:
        if self._simple:  # what its __init__ would do, several times faster
            merged = object.__new__(self.annotation)
            merged.__dict__.update(state.__dict__, **changes)
            return merged
        return self._make({name: getattr(state, name) for name in self._named} | dict(changes))

    def changed(self, state: Any, changes: Any) -> Any:
        """The state after `changes`: None, a dict of fields, or a whole state."""
        if isinstance(changes, Mapping):
            return self.merge(state, self._known(changes))
        return state if changes is None else changes

    def refuse(self, value: Any) -> NoReturn:
        raise Unstorable(
            f"the state must be a {self.annotation.__name__}, not a {type(value).__name__}: "
            "a node returns the state, or a copy with its changes"
        )

    def _known(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        if strange := [name for name in fields if name not in self._named]:
            raise Unstorable(f"{self.annotation.__name__} has no field {strange[0]!r}, only {[*self._named]}")
        return fields

    def _make(self, fields: dict[str, Any]) -> Any:
        if self._is_model:
            return self.annotation.model_construct(**fields)
        late = {name: fields.pop(name) for name in self._late}
        state = self.annotation(**fields)
        for name, value in late.items():
            object.__setattr__(state, name, value)
        return state
