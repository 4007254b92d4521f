"""What a tool accepts: the schema that the model is shown, and the check of what it sends.

Arguments reach a function exact and typed, or not at all. Pydantic is imported on first use, as it
would be most of the time and memory of importing the library.
"""

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args

from pyharness.agent.arguments import read, refusal
from pyharness.agent.canonical import spell, spell_fields
from pyharness.agent.json_schema import Schema, simplify
from pyharness.errors import ToolError, UsageError
from pyharness.kernel.signatures import Signature

if TYPE_CHECKING:
    from pydantic import TypeAdapter


class Parameters:
    """Make one with `of`, `of_type` or `from_schema`."""

    def __init__(self, schema: Schema, adapter: "TypeAdapter[Any] | None", fields: Mapping[str, Any]) -> None:
        self.schema = simplify(schema)
        self.schema.setdefault("properties", {})
        self.description: str = self.schema.pop("description", "")
        self._full_schema = schema
        self._adapter = adapter
        self._fields = fields
        self._positional: tuple[str, ...] = ()
        self.whole = False  # whether the arguments together are one value
        self._quick: tuple[Callable[..., Any], Callable[..., bytes]] | None = None

    @classmethod
    def of(cls, function: Callable[..., Any], *, skip: str | None = None) -> Self:
        """The parameters of a callable, without the one named `skip`."""
        from pydantic import ConfigDict, Field, with_config
        from pydantic.fields import FieldInfo
        from pydantic_core import SchemaSerializer, SchemaValidator
        from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

        signature = Signature(function, skip)
        types: dict[str, Any] = {}
        for parameter in signature.parameters:
            kind, default = parameter.annotation, parameter.default
            if type(default) in (int, float) and int not in (options := (kind, *get_args(kind))):
                # So that `amount: Decimal = 0` is the same call whether the 0 is sent or not.
                default = next((to(str(default)) for to in (float, Decimal) if to in options), default)
            if default is not parameter.empty:
                kind = Annotated[kind, default if isinstance(default, FieldInfo) else Field(default=default)]
            types[parameter.name] = kind
        # Unlike a model's fields, a TypedDict's keys can have any name.
        arguments: Any = TypedDict("Arguments", types)  # type: ignore[misc]
        config = ConfigDict(extra="forbid", allow_inf_nan=False)
        adapter, schema = _adapt(with_config(config)(arguments), signature.name, signature.namespace)
        del schema["additionalProperties"]
        for name, words in signature.described.items():
            if words and name in schema["properties"]:
                schema["properties"][name].setdefault("description", words)

        self = cls(schema, adapter, {name: FieldInfo.from_annotation(kind) for name, kind in types.items()})
        self.description = signature.description
        self._positional = tuple(p.name for p in signature.parameters if p.kind is p.POSITIONAL_ONLY)
        if _is_plain(core := adapter.core_schema):
            validator = SchemaValidator(core, {"allow_inf_nan": False})
            self._quick = validator.validate_json, SchemaSerializer({"type": "any"}).to_json
        return self

    @classmethod
    def of_type(cls, kind: Any) -> Self:
        """One value of a type: an object is given by its fields, anything else as `input`."""
        adapter, schema = _adapt(kind, repr(kind))
        if "properties" in simplify(schema):
            self = cls(schema, adapter, {})
            self.whole = True
            return self

        def function(input: Any, /) -> None: ...

        function.__annotations__["input"] = kind
        return cls.of(function)

    @classmethod
    def from_schema(cls, schema: Schema) -> Self:
        """Keyword arguments that a JSON schema describes.

        A fraction arrives as a float, or as a Decimal if it has more digits than a float can keep.
        """
        try:
            schema = {"type": "object"} | json.loads(json.dumps(schema, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UsageError(f"a tool's schema must be a JSON schema, as a dict: {error}") from error
        if schema["type"] != "object":
            raise UsageError('a tool\'s schema must have "type": "object", with a property for each argument')
        self = cls(schema, None, {})
        self._fields = dict.fromkeys(self.schema["properties"])
        return self

    def bind(self, arguments: str | bytes) -> tuple[tuple[Any, ...], dict[str, Any], bytes]:
        """Validate a model's JSON: the args, the kwargs, and their canonical JSON.

        Raises `ToolError` with a message that the model can act on.
        """
        if self._quick is None:
            values, canonical = self._validate(arguments)
        else:
            validate, encode = self._quick
            try:
                values = validate(arguments, strict=True)
            except ValueError:
                values, _ = self._validate(arguments)
            canonical = encode(values)
        if self.whole:
            return (values,), {}, canonical
        if self._positional:
            return tuple(values.pop(name) for name in self._positional), values, canonical
        return (), values, canonical

    def _validate(self, arguments: str | bytes) -> tuple[Any, bytes]:
        values = sent = read(arguments, self._full_schema, typed=self._adapter is not None)
        try:
            if self._adapter is None:
                properties = self.schema["properties"].items()
                defaults = {k: p["default"] for k, p in properties if isinstance(p, dict) and "default" in p}
                return sent, spell_fields(defaults | sent, self._fields, sent).encode()
            values = _convert(self._adapter, json.dumps(sent, ensure_ascii=False, default=float).encode())
            canonical = spell(values, sent) if self.whole else spell_fields(values, self._fields, sent)
            return values, canonical.encode()
        except UnicodeEncodeError:
            raise ToolError("The arguments hold half of a surrogate pair. Send whole characters.") from None


def output_schema(kind: Any) -> Schema:
    """The schema to send for an agent's `output=` type."""
    return simplify(_adapt(kind, repr(kind))[1])


def _convert(adapter: "TypeAdapter[Any]", text: bytes) -> Any:
    from pydantic import ValidationError

    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        raise refusal((problem["loc"], problem["msg"]) for problem in error.errors()) from None


def _adapt(
    kind: Any, owner: str, namespace: dict[str, Any] | None = None
) -> "tuple[TypeAdapter[Any], Schema]":
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema
    from pydantic_core import SchemaError

    class Generator(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def decimal_schema(self, schema: Any) -> Schema:
            # Pydantic's own is a union with a patterned string, which servers mishandle.
            bounds: Any = {key: float(schema[key]) for key in ("ge", "gt", "le", "lt") if key in schema}
            return self.float_schema(bounds) | {"format": "decimal"}

        def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
            return value

    try:
        adapter = TypeAdapter(kind)
        adapter.rebuild(_types_namespace=namespace)
        return adapter, adapter.json_schema(schema_generator=Generator)
    except (PydanticUndefinedAnnotation, PydanticUserError, SchemaError) as error:
        raise UsageError(
            f"{owner} needs a type that a model cannot send as JSON: change it, or supply the value "
            f"with functools.partial or ctx.deps. Pydantic says: {str(error).splitlines()[0]}"
        ) from error


def _is_plain(core: Mapping[str, Any]) -> bool:
    """Whether strict validation alone is exact for this pydantic schema, and its plain JSON canonical."""
    match core["type"]:
        case "typed-dict" if core["cls"].__module__ == __name__:
            return all(_is_plain(field) for field in core["fields"].values())
        case "typed-dict-field":
            return "validation_alias" not in core and _is_plain(core["schema"])
        case "default":
            simple = type(default := core.get("default", ...)) in (type(None), str, int, bool)
            return (simple or (type(default) is float and abs(default) < 1e308)) and _is_plain(core["schema"])
        case "nullable":
            return _is_plain(core["schema"])
        case "list":
            return _is_plain(core["items_schema"])
        case "literal":
            return all(type(option) is str for option in core["expected"])
        case kind:
            return kind in ("str", "int", "float", "bool") and not core.get("allow_inf_nan")
