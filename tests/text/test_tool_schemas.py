"""Schemas as pydantic, zod and MCP servers write them, in each form's grammar."""

import datetime
import decimal
import enum
import pathlib
import random
import uuid
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from kapitsa._base.errors import SchemaError
from kapitsa._chat.tools import Tool
from support.call_forms import FORMS
from support.replies import model_of
from support.tiny import END_TOKEN

each_syntax = pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "lfm2"])


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel, extra="forbid"):
    """In the order of the alphabet, which one form demands."""

    colour: Colour
    count: int = pydantic.Field(gt=0)
    day: datetime.date
    key: uuid.UUID | None = None
    labels: dict[str, int] = {}
    pair: tuple[int, bool] = (0, False)
    path: pathlib.Path
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    text: str = ""


ORDER = {"colour": "red", "count": 2, "day": "2026-01-31", "key": None, "path": "a/b"}
ORDER |= {"pet": {"kind": "cat", "kittens": [{"kind": "cat"}]}, "text": 'a "b"\nc'}
EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "properties": {
        "a": {"type": "array", "items": {"type": "integer"}},
        "b": {"$ref": "#/properties/a"},
        "c": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        "d": {"type": "object", "propertyNames": {"type": "string"}},
    },
    "additionalProperties": False,
}
ODD = [
    EMAIL,
    {"type": "array", "uniqueItems": True},
    {"type": "STRING"},
    {"type": "string", "required": True},
    {"type": "integer", "minimum": 3, "maximum": 1},
    {"$ref": "#/$defs/missing"},
    {"$ref": "#/properties/v"},
    {"oneOf": [{"type": "string"}, {"minLength": 1}]},
    {"if": {"const": 1}, "then": False},
    {"anyOf": []},
    {"enum": []},
    {"type": "string", "enum": [1]},
    {"type": "object", "properties": []},
    "string",
    None,
    False,
]


def grammar_of(name, schema, strict, required=True):
    """The request, which has been checked."""
    request = {"tools": [Tool("f", None, schema, strict)], "required": required}
    model_of(name).start(**request, start="no reasoning")
    return name, request | {"start": "no reasoning" if required else "turn"}


def allows(grammar, text, whole=True):
    name, request = grammar
    return model_of(name).allows(text, **request, cut=not whole)


def json_grammar(schema):
    return "generic", {"schema": schema}


def written(name, arguments):
    return FORMS[name].write([("f", arguments)])


@each_syntax
def test_a_pydantic_model_is_enforced(name):
    grammar = grammar_of(name, Order.model_json_schema(), strict=True)
    # What the unescaped form cannot say in its own syntax, it says as JSON.
    as_json = {'<|"|>2026-01-31<|"|>': '"2026-01-31"'}
    as_json['{kind:<|"|>cat<|"|>,kittens:[{kind:<|"|>cat<|"|>}]}'] = '{"kind": "cat"}'
    changes = [{}, {"colour": "blue"}, {"count": 0}, {"day": "2026-13-01"}, {"key": "a"}]
    for change in [*changes, {"pet": {"kind": "fish"}}, {"zoo": 1}]:
        text = written(name, ORDER | change)
        for own, plain in as_json.items():
            text = text.replace(own, plain)
        assert allows(grammar, text) == (not change), change


@each_syntax
def test_zods_references_and_empty_keywords_are_enforced(name):
    grammar = grammar_of(name, ZOD, strict=True)
    assert allows(grammar, written(name, {"b": [1], "c": True, "d": {}}))
    assert allows(grammar, written(name, {}))
    assert not allows(grammar, written(name, {"b": [True]}))


@each_syntax
@pytest.mark.parametrize("odd", ODD, ids=str)
def test_a_tool_that_is_not_strict_never_fails(name, odd):
    for schema in ({"properties": {"v": odd}}, {"properties": {"v": odd}, "required": ["v"]}):
        for required in (False, True):
            model, choose = model_of(name), random.Random(0).choice
            parser, held = model.start(**grammar_of(name, schema, False, required)[1])
            for token in model.tokens(model.tokenizer.reply_format.calls.opening):
                held.advance(token)
            while parser.matcher and len(parser.tokens) < 60 and END_TOKEN not in parser.tokens:
                mask = np.unpackbits(np.frombuffer(held.mask(), np.uint8), bitorder="little")
                held.advance(int(choose(np.flatnonzero(mask))))
            assert not parser.cut_short


@each_syntax
@pytest.mark.parametrize(
    ("odd", "keyword"),
    [
        (EMAIL, "pattern"),
        ({"anyOf": [EMAIL, {"type": "null"}]}, "pattern"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/properties/v"}, "ref"),
        ({"oneOf": [{"type": "string"}, {"minLength": 1}]}, "oneOf"),
    ],
)
def test_a_strict_tool_is_refused_with_its_name_and_the_keyword(name, odd, keyword):
    with pytest.raises(SchemaError, match=f"tool f .*{keyword}"):
        grammar_of(name, {"properties": {"v": odd}}, strict=True)


@each_syntax
def test_a_tool_whose_schema_is_broken_or_open_can_still_be_given_arguments(name):
    broken = {"properties": {"v": {"$ref": "#/nowhere"}}, "required": ["v"]}
    for schema in (broken, {"additionalProperties": {"type": "integer"}}):
        text = written(name, {"v": 1})
        texts = (text, text.replace("{v:", '{"v":'))
        assert any(allows(grammar_of(name, schema, strict=False), text) for text in texts)


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"minLength": 2, "maxLength": 3}, ["ab", "é\nb", "a<\n"], ["a", "abcd"]),
        ({"minLength": 1}, ["a", "a\n\nb"], [""]),
        ({"pattern": r"^\d+/[a-z]$"}, ["12/a"], ["12/ab", "x1/a", "\u0663/a"]),
        ({"pattern": "b", "maxLength": 3}, ["b", "abc"], ["ac", "abcd"]),
        ({"pattern": r"^a\$"}, ["a$", "a$b"], ["a", "ba$"]),
        ({"pattern": "^20", "format": "date"}, ["2026-01-31"], ["1999-01-31", "20"]),
        ({"format": "email"}, ["a.b@c-d.org"], ["a", "a@", "a b@c.org"]),
        ({"format": "uri"}, ["https://a.org/b?c=%20#d"], ["a.org", "https://a.org/b c"]),
        ({"format": "hostname"}, ["a-b.org", "a"], ["-a", "a..b"]),
        ({"format": "ipv4"}, ["10.0.255.1"], ["10.0.256.1", "10.0.1"]),
        ({"format": "ipv6"}, ["1:0:0:0:0:0:a:ffff"], ["1:2", "g::"]),
        ({"format": "duration"}, ["P1DT2H", "PT5M", "P2W"], ["P", "PT", "5M"]),
    ],
)
def test_a_strict_string_is_held_to_its_pattern_and_length(name, keywords, good, bad):
    schema = {"properties": {"v": {"type": "string", **keywords}, "w": {"type": "integer"}}}
    grammar = grammar_of(name, schema, strict=True)
    assert [v for v in good + bad if allows(grammar, written(name, {"v": v, "w": 1}))] == good


@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"type": "string", "pattern": "</parameter>"}, "pattern"),
        ({"allOf": [{"type": "string"}, {"maxLength": 3}]}, "allOf"),
        ({"type": "string", "anyOf": [{"const": "a"}, {"const": "b"}]}, "anyOf"),
        ({"$ref": "#/properties/w", "maxLength": 3}, "ref"),
    ],
)
def test_a_strict_string_that_the_xml_form_cannot_hold_is_refused(value, keyword):
    schema = {"properties": {"v": value, "w": {"type": "string"}}}
    with pytest.raises(SchemaError, match=f"tool f .*{keyword}"):
        grammar_of("xml", schema, strict=True)


def test_a_union_is_narrowed_to_what_can_be_enforced():
    schema = pydantic.TypeAdapter(decimal.Decimal).json_schema()
    schema["anyOf"][1]["pattern"] = r"^(?!\.$)\d*\.?\d*$"
    assert [allows(json_grammar(schema), text) for text in ("1.5", '"."')] == [
        True,
        False,
    ]


def test_no_comma_is_allowed_that_no_key_could_follow():
    schema = {"properties": {"on": {}}, "additionalProperties": False, "type": "object"}
    grammar = json_grammar(schema | {"patternProperties": {"^on$": {"type": "boolean"}}})
    texts = ('{"on":true}', '{"on":1', '{"on":true,')
    assert [allows(grammar, text, whole=False) for text in texts] == [True, False, False]
    wider = json_grammar(schema | {"patternProperties": {"^o.*$": {"type": "boolean"}}})
    assert allows(wider, '{"on":true,"off":true}')


@pytest.mark.parametrize("name", FORMS)
def test_a_strict_tool_leaves_text_free_in_every_form(name):
    schema = {"type": "object", "properties": {"v": {"type": "integer"}}}
    grammar = grammar_of(name, schema, strict=True, required=False)
    assert allows(grammar, FORMS[name].say.format("If a < b, <b> or <|> {then} [this]."))
    assert allows(grammar, written(name, {"v": 1}))
    assert not allows(grammar, written(name, {"v": True}))


@pytest.mark.parametrize("name", FORMS)
def test_with_a_schema_for_the_reply_it_is_json_or_a_call(name):
    schema = {"type": "object", "properties": {"v": {"type": "integer"}}}
    answer = {"type": "object", "additionalProperties": {"$ref": "#/$defs/a"}}
    answer["$defs"] = {"a": {"type": "string"}}
    grammar = (
        name,
        {"tools": [Tool("f", None, schema, True)], "schema": answer, "start": "no reasoning"},
    )
    texts = ('{"age": "7"}', '{"name": "Ada"}', '{"age": 7}')
    assert [allows(grammar, FORMS[name].say.format(t)) for t in texts] == [True, True, False]
    assert [allows(grammar, written(name, {"v": v})) for v in (1, True)] == [True, False]
