"""JSON schemas in the form that self-hosted servers can use.

Ollama drops references, limits and defaults, and a `pattern` can break llama.cpp and crash Ollama. So
references are inlined, limits are repeated in words, and patterns are given in words alone.
"""

import json
from typing import Any
from urllib.parse import unquote

from pyharness.errors import UsageError

Schema = dict[str, Any]

_MAX_INLINED = 200  # models that share models multiply when inlined; past this they stay references
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_KINDS = {"properties": dict, "required": list, "enum": list, "anyOf": list, "oneOf": list, "allOf": list}
_DROPPED = {"title", "$defs", "definitions", "$schema", "$id", "discriminator", "pattern", "writeOnly"}
_NESTED = {"items", "prefixItems", "additionalProperties", "propertyNames", "contains"}
_NESTED |= {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_IN_WORDS = {
    "format": "format",
    "pattern": "pattern",
    "minimum": "at least",
    "exclusiveMinimum": "more than",
    "maximum": "at most",
    "exclusiveMaximum": "less than",
    "multipleOf": "multiple of",
    "minLength": "min length",
    "maxLength": "max length",
    "minItems": "min items",
    "maxItems": "max items",
    "default": "default",
}


def resolve(root: Schema, reference: str) -> Schema:
    """The part of `root` that a `$ref` points to."""
    document, *steps = reference.split("/")
    node: Any = root if document == "#" else None
    try:
        for step in steps:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        node = None
    if not isinstance(node, dict):
        raise UsageError(f"the schema refers to {reference!r}, which is not in it: put it under $defs")
    return node


def simplify(root: Schema) -> Schema:
    """A copy of the schema to send. Only a recursive or a vast one keeps references."""
    kept: list[str] = []
    inlined = 0

    def visit(node: Any, inside: tuple[str, ...]) -> Any:
        nonlocal inlined
        if isinstance(node, list):
            return [visit(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        node = dict(node)
        _check(node)
        if reference := node.pop("$ref", None):
            if reference not in inside and inlined < _MAX_INLINED:
                inlined += 1
                return visit(resolve(root, reference) | node, (*inside, reference))
            if reference not in kept:
                kept.append(reference)
            node["$ref"] = f"#/$defs/{_name(reference)}"
        if patterned := node.pop("patternProperties", None):
            node["additionalProperties"] = {"anyOf": list(patterned.values())}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if node.get("format") == "decimal":
            del node["format"]
        if limits := _limits(node):
            node["description"] = f"{node.get('description', '')} ({limits})".lstrip()
        if "properties" in node:
            node["properties"] = {name: visit(part, inside) for name, part in node["properties"].items()}
        return {k: visit(v, inside) if k in _NESTED else v for k, v in node.items() if k not in _DROPPED}

    schema: Schema = visit(root, ("#",))
    for reference in kept:  # grows as it is read
        definition = visit(resolve(root, reference), (*kept,))
        schema.setdefault("$defs", {})[_name(reference)] = definition
    return schema


def _check(node: Schema) -> None:
    """Catch the usual slips of a schema written by hand, which would otherwise fail every call."""
    types = node.get("type", [])
    for name in types if isinstance(types, list) else [types]:
        if name not in _TYPES:
            raise UsageError(f"the schema has the type {name!r}: use one of {', '.join(_TYPES)}")
    for key, kind in _KINDS.items():
        if not isinstance(node.get(key, kind()), kind):
            raise UsageError(f"the schema's {key!r} must be a {kind.__name__}, not {node[key]!r}")
    for name, part in node.get("properties", {}).items():
        if not isinstance(part, dict | bool):
            raise UsageError(f'the property {name!r} needs a schema, such as {{"type": "string"}}')


def _name(reference: str) -> str:
    return reference.removeprefix("#/$defs/").replace("#", "root").replace("/", ".")


def _limits(node: Schema) -> str:
    limits = ((words, node[key]) for key, words in _IN_WORDS.items() if node.get(key) is not None)
    return "; ".join(
        f"{words} {limit if limit and isinstance(limit, str) else json.dumps(limit, ensure_ascii=False)}"
        for words, limit in limits
    )
