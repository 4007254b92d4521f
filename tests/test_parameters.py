"""Schemas from signatures, and arguments checked against them. Every annotation here is a string."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr, create_model, field_serializer

from pyharness.agent.schema import Parameters, output_schema
from pyharness.errors import ToolError, UsageError


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    """Where to deliver."""

    title: str = ""
    zip: str = Field(pattern=r"^\d{5}$", description="Postal code")


class Tree(BaseModel):
    value: int
    children: list[Tree] = []


class All(BaseModel):
    of: list[All | AnyOf]
    op: Literal["all"]


class AnyOf(BaseModel):
    of: list[All | AnyOf]
    op: Literal["any"]


def taking(kind, *default):
    def function(x): ...

    function.__annotations__ = {"x": kind}
    function.__defaults__ = default
    return Parameters.of(function)


def value(kind, text):
    return taking(kind).bind(f'{{"x":{text}}}')[1]["x"]


def refused(parameters, arguments):
    with pytest.raises(ToolError) as caught:
        parameters.bind(arguments)
    return str(caught.value)


def call(function, arguments):
    args, kwargs, _ = Parameters.of(function).bind(arguments)
    return function(*args, **kwargs)


GOOGLE = """Find orders.

    Args:
        name (str): The customer's name:
            first, then last.
        limit: How many.

    Returns:
        name: not a parameter.
    """
NUMPY = """Find orders.

    Parameters
    ----------
    name : str
        The customer's name:
        first, then last.
    limit
        How many.

    Returns
    -------
    name : str
        not a parameter.
    """
SPHINX = """Find orders.

    :param str name: The customer's name:
        first, then last.
    :param limit: How many.
    :type limit: int
    :returns: orders
    """


@pytest.mark.parametrize("doc", [GOOGLE, NUMPY, SPHINX], ids=["google", "numpy", "sphinx"])
def test_descriptions_come_from_the_docstring(doc):
    def find(name: str, limit: int = 5): ...

    find.__doc__ = doc
    parameters = Parameters.of(find)
    assert parameters.description == "Find orders."
    assert parameters.schema == {
        "type": "object",
        "properties": {
            "name": {"type": "string", "description": "The customer's name: first, then last."},
            "limit": {"type": "integer", "default": 5, "description": "How many. (default 5)"},
        },
        "required": ["name"],
    }


def test_a_warning_after_the_arguments_stays_in_the_description():
    def close(account: str):
        """Close it.

        Args:
            account: Which.

        Warning: cannot be undone.
        """

    assert Parameters.of(close).description == "Close it.\n\nWarning: cannot be undone."


def test_methods_callable_objects_and_decorated_functions_are_tools():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    class Shop:
        """The shop."""

        class Size(Enum):
            BIG = "big"

        @logged
        def plain(self, n: Speed):
            return n

        def nested(self, n: Size):
            return n

        def __call__(self, n: Speed):
            return n

    assert call(Shop().plain, '{"n":"fast"}') is call(Shop(), '{"n":"fast"}') is Speed.FAST
    assert call(Shop().nested, '{"n":"big"}') is Shop.Size.BIG
    assert Parameters.of(Shop()).description == "The shop."


def test_what_a_partial_binds_is_hidden_and_cannot_be_overridden():
    def orders(db: Unresolvable, status: str, tenant: Unresolvable = None):  # noqa: F821
        """List orders."""
        return db, status, tenant

    mine = functools.partial(orders, "db", tenant="acme")
    parameters = Parameters.of(mine)
    assert (list(parameters.schema["properties"]), parameters.description) == (["status"], "List orders.")
    assert call(mine, '{"status":"open"}') == ("db", "open", "acme")
    assert "tenant: unknown key" in refused(parameters, '{"status":"open","tenant":"other"}')


def test_any_parameter_name_and_kind_works():
    def odd(schema: int, /, model_config: int, _x: int, *rest, copy: int = Field(4, ge=1), **more):
        return schema, model_config, _x, copy

    assert call(odd, '{"_x":3,"model_config":2,"schema":1}') == (1, 2, 3, 4)


def test_the_context_and_the_return_type_need_not_resolve():
    def tool(ctx: Missing, n: int) -> Missing: ...  # noqa: F821

    parameters = Parameters.of(tool, skip="ctx")
    assert parameters.bind('{"n":1}') == ((), {"n": 1}, b'{"n":1}')
    assert "ctx: unknown key" in refused(parameters, '{"n":1,"ctx":{}}')


def test_types_local_to_a_function_resolve():
    @dataclass
    class Line:
        price: Decimal

    @dataclass
    class Basket:
        lines: list[Line]

    def buy(basket: Basket):
        return basket

    assert call(buy, '{"basket":{"lines":[{"price":19.99}]}}') == Basket([Line(Decimal("19.99"))])


def test_what_cannot_be_a_tool_is_refused_with_the_remedy():
    def unresolved(order: Missing): ...  # noqa: F821
    def opaque(process: subprocess.Popen): ...

    for function, words in [(unresolved, "`order`"), (opaque, "partial"), (lambda **kwargs: 0, "wraps")]:
        with pytest.raises(UsageError, match=words):
            Parameters.of(function)


def test_nested_models_are_inlined_with_limits_in_words_and_no_pattern():
    schema = taking(Annotated[list[Address], Field(max_length=3)]).schema["properties"]["x"]
    assert schema["description"] == "(max items 3)"
    assert schema["items"] == output_schema(Address)
    assert schema["items"] == {
        "type": "object",
        "description": "Where to deliver.",
        "properties": {
            "title": {"type": "string", "default": "", "description": '(default "")'},
            "zip": {"type": "string", "description": r"Postal code (pattern ^\d{5}$)"},
        },
        "required": ["zip"],
    }
    assert "x.zip: String should match" in refused(taking(Address), '{"x":{"zip":"1"}}')


def test_a_recursive_model_keeps_one_reference():
    schema = output_schema(Tree)
    assert schema["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert schema["$defs"]["Tree"]["required"] == ["value"]
    assert value(Tree, '{"value":1,"children":[{"value":2}]}').children[0].value == 2


def test_models_that_share_models_do_not_explode():
    definitions = {"0": {"type": "integer"}}
    for level in range(1, 40):
        below = {"$ref": f"#/$defs/{level - 1}"}
        definitions[str(level)] = {"type": "object", "properties": {"a": below, "b": below}}
    parameters = Parameters.from_schema({"properties": {"x": {"$ref": "#/$defs/39"}}, "$defs": definitions})
    assert len(json.dumps(parameters.schema)) < 50_000


def test_a_deep_recursive_union_is_refused_without_trying_every_path():
    text = '{"op":"any","of":[' * 28 + "true" + "]}" * 28
    assert "expected object" in refused(taking(All | AnyOf), f'{{"x":{text}}}')


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Decimal, "19.99", Decimal("19.99")),
        (Decimal, "19.90", Decimal("19.90")),
        (Decimal, '"19.90"', Decimal("19.90")),
        (Decimal | None, "0.1000000000000000055", Decimal("0.1000000000000000055")),
        (Decimal, str(10**40 + 1), Decimal(10**40 + 1)),
        (
            dict[str, list[Decimal]],
            '{"a":[1.00000000000000000001]}',
            {"a": [Decimal("1.00000000000000000001")]},
        ),
        (int, str(10**40 + 1), 10**40 + 1),
        (int, "9007199254740993.0", 9007199254740993),
        (int, '"7"', 7),
        (float, "2", 2.0),
        (str, "1042", "1042"),
        (str, '"[1]"', "[1]"),
        (int | str, '"7"', "7"),
        (str | int, "7", 7),
        (bool, '"false"', False),
        (date, '"2026-03-01"', date(2026, 3, 1)),
        (tuple[int, Speed], '[1,"slow"]', (1, Speed.SLOW)),
        (list[int], '"[1, 2]"', [1, 2]),
        (Address, r'"{\"zip\": \"75001\"}"', Address(zip="75001")),
        (Any, '{"a":[1.5,null]}', {"a": [1.5, None]}),
    ],
)
def test_values_arrive_exact_and_typed(kind, text, expected):
    assert repr(value(kind, text)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        (int, "true", "x: expected integer, got true"),
        (int, "1.5", "expected integer"),
        (bool, "1", "expected boolean"),
        (Decimal, "true", "expected number"),
        (Literal[1, 2], "true", "expected integer"),
        (Tree, '{"value":false}', "x.value: expected integer"),
        (Tree, '{"value":1,"childs":[]}', "x.childs: unknown key (known: value, children)"),
        (Speed | None, '"quick"', '["slow", "fast"]'),
        (date, "86400", "YYYY-MM-DD"),
        (date, '"86400"', "date"),
        (float, "NaN", "NaN"),
        (float, '"inf"', "expected number"),
        (float, "1e999", "range"),
        (float, "9" * 400, "expected number"),
        (Decimal, "1e-999999999", "range"),
        (int, "9" * 5000, "not valid JSON"),
        (str, r'"\ud83d"', "surrogate"),
        (Any, "[" * 70 + "]" * 70, "64 levels"),
        (Any, "[" * 100_000, "64 levels"),
        (str, "'single'", "You sent: {\"x\":'single'}"),
        (str, '"' + "long" * 10_000, "not valid JSON"),
        (list[int], json.dumps(["no"] * 1000), "995 more"),
    ],
    ids=lambda part: str(part)[:20],
)
def test_bad_arguments_get_a_short_message_that_names_the_fault(kind, text, words):
    message = refused(taking(kind), f'{{"x":{text}}}')
    assert words in message
    assert len(message.encode()) < 500


def test_no_text_means_no_arguments_and_null_means_the_default():
    assert Parameters.of(lambda: 0).bind("") == ((), {}, b"{}")
    assert taking(int, 3).bind(b'{"x":null}')[1] == {"x": 3}
    assert taking(int | None, 3).bind(b'{"x":null}')[1] == {"x": None}
    assert "x: missing" in refused(taking(int), b"")
    assert "expected object" in refused(taking(int), b"[1]")


def test_equivalent_calls_have_one_canonical_form():
    def simple(b: str, a: float = 1): ...
    def rich(amount: Decimal, notes: dict, tags: set[str] = frozenset(), fee: Decimal = 0): ...

    calls = ['{"b":"é\\n"}', '{"a":1.0, "b":"\\u00e9\\n"}', '{"a":"1","b":"é\\n"}']
    assert {Parameters.of(simple).bind(text)[2] for text in calls} == {'{"b":"é\\n","a":1.0}'.encode()}
    calls = [
        '{"amount":10.0,"notes":{"b":{"y":1,"x":2},"a":1}}',
        '{"fee":0.00,"tags":[],"notes":{"a":1.0,"b":{"x":2,"y":1}},"amount":"10.00"}',
    ]
    assert {Parameters.of(rich).bind(text)[2] for text in calls} == {
        b'{"amount":"10","notes":{"a":1,"b":{"x":2,"y":1}},"tags":[],"fee":"0"}'
    }


def test_a_generated_default_does_not_make_the_same_call_look_new():
    @dataclass
    class Ticket:
        id: UUID = field(default_factory=uuid4)
        tags: list[str] = field(default_factory=list)

    bind = taking(list[Ticket]).bind
    assert bind('{"x":[{}]}')[2] == bind('{"x":[{"tags":[]}]}')[2]
    assert bind(f'{{"x":[{{"id":"{uuid4()}"}}]}}')[2] != bind(f'{{"x":[{{"id":"{uuid4()}"}}]}}')[2]


def test_different_calls_stay_different_whatever_their_serializers_hide():
    class Login(BaseModel):
        model_config = ConfigDict(extra="allow")
        password: SecretStr = SecretStr("")
        hidden: int = Field(0, exclude=True, alias="Hidden")
        amount: Decimal = Decimal(0)

        @field_serializer("amount")
        def rounded(self, amount):
            return round(amount)

    changes = ['"password":"hunter2"', '"password":"hunter3"', '"Hidden":1', '"hidden":1', '"other":1', ""]
    changes += [f'"amount":1.{"0" * 40}{digit}' for digit in (1, 2)]
    forms = {Parameters.of_type(Login).bind(f"{{{change}}}")[2] for change in changes}
    assert len(forms) == len(changes)
    assert b"hunter" not in b"".join(forms)


def test_a_type_is_given_by_its_fields_or_as_input():
    assert Parameters.of_type(Address).bind('{"zip":"75001"}')[:2] == ((Address(zip="75001"),), {})
    assert Parameters.of_type(Tree).bind('{"value":1}')[0] == (Tree(value=1),)
    assert Parameters.of_type(create_model("Empty")).bind("")[2] == b"{}"
    assert Parameters.of_type(list[int]).bind('{"input":[1]}') == (([1],), {}, b'{"input":[1]}')
    assert Parameters.of_type(str).schema["required"] == ["input"]


BOOKING = {
    "type": "object",
    "properties": {
        "cabin": {"enum": ["economy", "business"], "default": "economy"},
        "legs": {"type": "array", "items": {"$ref": "#/definitions/leg"}, "minItems": 1},
        "price": {"type": ["number", "null"], "minimum": 0.1},
    },
    "required": ["legs"],
    "definitions": {"leg": {"type": "object", "properties": {"code": {"type": "string", "pattern": "^H"}}}},
}


def test_a_json_schema_passes_its_arguments_through():
    bind = Parameters.from_schema(BOOKING).bind
    assert bind('{"price":0.1,"legs":[{"seat":2,"code":"H1"}]}') == (
        (),
        {"price": 0.1, "legs": [{"seat": 2, "code": "H1"}]},
        b'{"cabin":"economy","legs":[{"code":"H1","seat":2}],"price":0.1}',
    )
    _, kwargs, canonical = bind('{"legs":[{}],"price":0.1000000000000000055}')
    assert kwargs["price"] == json.loads(canonical, parse_float=Decimal)["price"]
    assert kwargs["price"] == Decimal("0.1000000000000000055")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{}", "legs: missing"),
        ('{"legs":[]}', "minItems 1"),
        ('{"legs":[{"code":"X"}]}', "legs.0.code: must respect pattern"),
        ('{"legs":[{}],"cabin":"first"}', "economy"),
        ('{"legs":[{}],"price":true}', "expected number or null"),
        ('{"legs":[{}],"price":0}', "minimum 0.1"),
        ('{"legs":[{}],"extra":0}', "unknown key"),
    ],
)
def test_a_json_schema_is_checked_locally(text, words):
    assert words in refused(Parameters.from_schema(BOOKING), text)


@pytest.mark.parametrize(
    "part", ["string", {"type": "str"}, {"required": True}, {"$ref": "other.json#/a"}, {"default": object()}]
)
def test_a_malformed_json_schema_is_refused_at_once(part):
    with pytest.raises(UsageError):
        Parameters.from_schema({"properties": {"x": part}})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["value", "children"]), inner)
    ),
    max_leaves=6,
)
KINDS = [int, float, str, list[float], Any, Tree, Decimal | None, set[int], dict[str, int | bool]]
taking_cached = functools.cache(taking)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(KINDS), JSON)
def test_any_json_is_refused_or_has_a_canonical_form_that_binds_to_the_same_call(kind, data):
    bind = taking_cached(kind).bind
    try:
        _, kwargs, canonical = bind(json.dumps({"x": data}))
    except ToolError:
        return
    assert bind(canonical) == ((), kwargs, canonical)


def test_pydantic_is_not_imported_until_a_schema_is_needed():
    code = "import sys, pyharness.agent.schema; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
