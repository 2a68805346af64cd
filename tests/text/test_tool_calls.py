"""The values of a call's arguments, in the forms that do not write them as JSON."""

import pytest

from kapitsa._chat.tools import Tool, ToolCall
from support.agent import xml_call
from support.replies import model_of

FILE = "a </parameter> b\nx = '</tool_call>'\n</parameter>\nc </parameter>\n</function>\n\n"


def read(text, schema):
    schemas = {"f": {"properties": {"v": schema}, "$defs": {"n": {"type": "integer"}}}}
    return model_of("xml").read(text, schemas).items


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "date"}, "2026-01-02", "2026-01-02"),
        ({"type": "string"}, FILE, FILE),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "-7", -7),
        ({"type": "boolean"}, "true", True),
        ({"type": "object"}, '{"a": "b\\nc"}', {"a": "b\nc"}),
        (None, "[" * 100, "[" * 100),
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
def test_an_xml_value_takes_its_schemas_type_or_stays_text(schema, text, value):
    (found,) = read(xml_call("f", v=text), schema)
    assert (found, type(found.arguments["v"])) == (ToolCall("f", {"v": value}), type(value))


def test_an_empty_xml_value_needs_no_line_of_its_own():
    text = xml_call("f", v="").replace("\n\n", "\n")
    assert read(text, {"type": "string"}) == [ToolCall("f", {"v": ""})]


def test_a_value_that_nests_without_end_cuts_the_reply_short():
    text = '<tool_call>\n{"name": "f", "arguments": {"v": ' + "[" * 70
    parser, _ = (model := model_of("hermes")).start({"f": {}})
    for token in model.tokens(text):
        parser.feed(token)
    assert (parser.state, parser.cut_short, parser.finish()) == ("done", True, [])


@pytest.mark.parametrize(("escaped", "text"), [(r"\ud83c\udf32", "🌲"), (r"\ud83c!", "\ufffd!")])
def test_escapes_are_read(escaped, text):
    call = f'<tool_call>{{"name": "f", "arguments": {{"v": "{escaped}"}}}}</tool_call>'
    assert model_of("hermes").read(call, {"f": {}}).items == [ToolCall("f", {"v": text})]


@pytest.mark.parametrize(("text", "value"), [("[1]", [1]), ("[true]", "[true]")])
def test_a_strict_xml_value_that_may_be_text_takes_another_type_only_if_it_fits(text, value):
    union = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
    tool = Tool("f", None, {"properties": {"v": union}}, strict=True)
    assert model_of("xml").read(xml_call("f", v=text), [tool]).items == [
        ToolCall("f", {"v": value})
    ]
