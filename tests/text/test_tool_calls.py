"""Tool calls are found in a stream wherever it is cut, and their arguments survive."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kapitsa._chat.reply.forms.hermes import XmlCalls
from kapitsa._chat.reply.tool_calls import ToolCall, ToolCallParser

FILE = "a </parameter> b\nx = '</tool_call>'\n</parameter>\nc </parameter>\n</function>\n\n"


def parse(pieces, schema=None, cut=False):
    parser = ToolCallParser(
        XmlCalls(), {"f": {"properties": {"v": schema}, "$defs": {"n": {"type": "integer"}}}}
    )
    items = [item for piece in pieces for item in parser.feed(piece)] + parser.feed("", True, cut)
    joined = []
    for kind, group in itertools.groupby(items, type):
        run = list(group)
        joined += ["".join(run)] if kind is str else run
    return joined


def xml(value):
    parameter = f"<parameter=v>\n{value}\n</parameter>"
    return f"<tool_call>\n<function=f>\n{parameter}\n</function>\n</tool_call>"


def as_json(value):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'v': value}})}\n</tool_call>"


def call(value):
    return ToolCall("f", {"v": value})


@pytest.mark.parametrize("write", [xml, as_json])
@pytest.mark.parametrize(
    "value", [FILE, "x </parameter></function></tool_call> y", as_json("a"), ""]
)
def test_quoted_tags_survive_every_split(write, value):
    text = f"Look:\n\n{write(value)}\n{write('b')}\n"
    for at in range(len(text)):
        assert parse([text[:at], text[at:]]) == ["Look:", call(value), call("b")]
    assert parse(text) == ["Look:", call(value), call("b")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "date"}, "2026-01-02", "2026-01-02"),
        ({"type": "integer"}, "007", "007"),
        ({"type": "integer"}, "2026-01-02", "2026-01-02"),
        ({"type": "integer"}, " -7", -7),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, '{"a": }', '{"a": }'),
        ({"type": "object"}, '{"a": "b\nc"}', {"a": "b\nc"}),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}, "7", 7),
        ({"$ref": "#/properties/v"}, "7", "7"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["7", 2]}, "2", 2),
        ({"enum": ["7", 2]}, "7", "7"),
        (None, "rm -rf $(ls | head -1) && echo 'done'", "rm -rf $(ls | head -1) && echo 'done'"),
        (None, "[1]", [1]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_takes_its_schemas_type_or_stays_text(schema, text, value):
    (found,) = parse([xml(text)], schema)
    assert (found, type(found.arguments["v"])) == (call(value), type(value))


@pytest.mark.parametrize(
    "text",
    [
        "Write <tool_call> to call one.  ",
        '<tool_call>\n{"name": "f", "arguments": {"v": }}\n</tool_call>',
        '<tool_call>\n{"name": 1}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": [1]}\n</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=v>\ncut off",
        "<tool_ca",
    ],
)
def test_what_is_no_call_stays_text_and_hides_no_later_call(text):
    assert parse(text) == [text]
    assert parse(f"{text}\n{as_json(1)}") == [text.rstrip(), call(1)]


def test_a_call_without_its_last_tag_counts_only_if_the_model_ended_it():
    text = xml("a").removesuffix("</tool_call>")
    assert (parse([text]), parse([text], cut=True)) == ([call("a")], [text])


def test_tags_without_their_line_breaks_are_understood():
    for value in ("a", "\na"):
        text = f"<tool_call><function=f><parameter=v>{value}</parameter></function></tool_call>"
        assert parse(text) == [call("a")]


def test_text_and_calls_are_given_as_soon_as_they_are_certain():
    parser = ToolCallParser(XmlCalls(), {"f": {}})
    assert parser.feed("see <tool_call> or \n<tool") == ["see <tool_call> or"]
    assert parser.feed(xml("a").removeprefix("<tool")) == [call("a")]


_PARTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=v>"]
_PARTS += ["</parameter>", "\n", " ", "a", "<", '{"name": "f"}', xml("a")]


@given(st.lists(st.sampled_from(_PARTS), max_size=14))
def test_the_cuts_between_pieces_change_nothing(pieces):
    text = "".join(pieces)
    assert parse(pieces) == parse([text]) == parse(text)
