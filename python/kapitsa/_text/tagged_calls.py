"""Calls between <tool_call> tags, as JSON or as XML.

    <tool_call>                                    <tool_call>
    {"name": "f", "arguments": {"key": 1}}         <function=f>
    </tool_call>                                   <parameter=key>
                                                   1
                                                   </parameter>
                                                   </function>
                                                   </tool_call>

The XML form escapes nothing. So a closing tag ends a value only if it starts a line and the call's
next tag follows it.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._text.lark import Rules, json_rule, quoted
from kapitsa._text.schemas import TYPE_NAMES, alternatives, properties_of, types_of, values_of
from kapitsa._text.tags import Tags
from kapitsa._text.tool_calls import CallFormat, Schemas, Tool, ToolCall

_FUNCTION = re.compile(r"<function=([^<>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
_XML_END = re.compile(r"</function>\s*</tool_call>")
_JSON_END = re.compile(r"\s*</tool_call>")
_VALUE_END = re.compile(rf"</parameter>\s*(?=<parameter=|{_XML_END.pattern})")
_VALUE_END_ON_ITS_LINE = re.compile(rf"(?<=\n){_VALUE_END.pattern}")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_STRING_KEYWORDS = ("pattern", "minLength", "maxLength")  # which the XML form cannot enforce
_AFTER_VALUE = "\n</parameter>\n"


class _TaggedCalls(CallFormat):
    """A model that was taught one form may slip into the other, so both are read."""

    tags = Tags("<tool_call>", "</tool_call>")

    def may_begin(self, body: str) -> bool:
        return body[:1] in ("", "{", "<")

    def parse(self, body: str, schemas: Schemas, final: bool) -> tuple[ToolCall, int] | None:
        if body.startswith("{"):
            return _json_call(body)
        parsed = _xml_call(body, schemas, tidy=True)
        return _xml_call(body, schemas, tidy=False) if parsed is None and final else parsed

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = rules.add(" | ".join(self._body(rules, tool) for tool in tools))
        call = rules.add(f'"\\n" {bodies} {quoted(self.tags.close)}')
        return f'{call} ("\\n" {quoted(self.tags.open)} {call})*' if parallel else call

    @abstractmethod
    def _body(self, rules: Rules, tool: Tool) -> str: ...


class JsonCalls(_TaggedCalls):
    def is_in(self, template: str) -> bool:
        return self.tags.open in template

    def _body(self, rules: Rules, tool: Tool) -> str:
        head = f'{{"name": {quoted(tool.name)}, "arguments": '
        arguments = rules.add(json_rule({"type": "object"} | tool.schema, not tool.strict))
        return f'{quoted(head)} {arguments} "}}\\n"'


class XmlCalls(_TaggedCalls):
    def is_in(self, template: str) -> bool:
        return self.tags.open in template and "<function=" in template

    def _body(self, rules: Rules, tool: Tool) -> str:
        required = tool.schema.get("required")
        parts = [quoted(f"<function={tool.name}>\n")]
        for key, schema in properties_of(tool.schema).items():
            head = quoted(f"<parameter={key}>\n")
            optional = not (isinstance(required, list) and key in required)
            parts.append(f"({head} {self._value(rules, tool, schema)}){'?' if optional else ''}")
        return " ".join([*parts, quoted("</function>\n")])

    def _value(self, rules: Rules, tool: Tool, schema: Any) -> str:
        kinds = alternatives(schema, tool.schema)
        types = types_of(kinds)
        if types and "string" not in types:
            shared = {
                key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema
            }
            return (
                f"{rules.add(json_rule(shared | schema, not tool.strict))} {quoted(_AFTER_VALUE)}"
            )
        listed = [[None] if kind.get("type") == "null" else values_of(kind) for kind in kinds]
        if listed and all(listed):
            words = [
                v if isinstance(v, str) else json.dumps(v) for values in listed for v in values
            ]
            return rules.add(" | ".join(quoted(word + _AFTER_VALUE) for word in words))
        for keyword in _STRING_KEYWORDS:
            if tool.strict and any(keyword in kind for kind in kinds):
                raise KapitsaError(
                    f"tools cannot be strict about {keyword} in {tool.name}, with this model"
                )
        return rules.text_until(_AFTER_VALUE)


def _xml_call(body: str, schemas: Schemas, tidy: bool) -> tuple[ToolCall, int] | None:
    if not (function := _FUNCTION.match(body)):
        return None
    name, at = function[1].strip(), function.end()
    schema = schemas.get(name, {})
    arguments = {}
    while parameter := _PARAMETER.match(body, at):
        key, at = parameter[1].strip(), parameter.end()
        ending = _VALUE_END_ON_ITS_LINE if tidy and body.startswith("\n", at) else _VALUE_END
        if not (end := ending.search(body, at)):
            return None
        text = body[at : end.start()].removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(
            text, types_of(alternatives(properties_of(schema).get(key), schema))
        )
        at = end.end()
    end = _XML_END.match(body, at)
    return (ToolCall(name, arguments), end.end()) if end else None


def _decode(text: str) -> tuple[Any, int] | None:
    """The JSON value at the start, and its length. Models put raw line breaks in strings."""
    try:
        value, length = json.JSONDecoder(strict=False).raw_decode(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return value, length


def _json_call(body: str) -> tuple[ToolCall, int] | None:
    if not (decoded := _decode(body)) or not (end := _JSON_END.match(body, decoded[1])):
        return None
    name = decoded[0].get("name")
    arguments = decoded[0].get("arguments", decoded[0].get("parameters")) or {}
    if isinstance(arguments, str) and (inner := _decode(arguments)):
        arguments = inner[0]
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    return ToolCall(name, arguments), end.end()


def _typed(text: str, types: set[str]) -> Any:
    """Whatever does not plainly have another of its schema's types stays the text that it is."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    decoded = _decode(word)
    if decoded is None or decoded[1] < len(word) or isinstance(decoded[0], str):
        return text
    if not types or "string" in types:
        types = (types or {"object", "array"}) - {"number", "boolean"}
    return decoded[0] if TYPE_NAMES[type(decoded[0])] in types else text
