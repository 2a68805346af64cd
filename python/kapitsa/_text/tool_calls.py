"""Finds tool calls in an answer as it streams, in Qwen's two forms.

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
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kapitsa._text.schemas import TYPE_NAMES, alternatives, properties_of, types_of
from kapitsa._text.tags import CALL_CLOSE, CALL_OPEN, begun

Form = Literal["json", "xml"]
Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name

_FUNCTION = re.compile(r"<function=([^<>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
_XML_END = re.compile(r"</function>\s*</tool_call>")
_JSON_END = re.compile(r"\s*</tool_call>")
_VALUE_END = re.compile(rf"</parameter>\s*(?=<parameter=|{_XML_END.pattern})")
_VALUE_END_ON_ITS_LINE = re.compile(rf"(?<=\n){_VALUE_END.pattern}")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write them


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def form_of(template: str) -> Form | None:
    """The form that a chat template teaches its model."""
    if CALL_OPEN not in template:
        return None
    return "xml" if "<function=" in template else "json"


class ToolCallParser:
    """The result is the same however the text is cut into pieces.

    A call is given when it is whole. One that is malformed or cut off stays in the text, so nothing
    is lost but the white space around calls.
    """

    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        self._held = ""
        self._after_call = False
        self._in_call = False

    def feed(self, text: str, final: bool = False, cut: bool = False) -> list[str | ToolCall]:
        """What is now certain. `cut` says that the model did not end the text itself."""
        self._held += text
        recent = self._held[-len(text) - len(CALL_CLOSE) :]
        if self._in_call and not final and CALL_CLOSE not in recent:
            return []
        self._in_call = False
        items: list[str | ToolCall] = []
        while (start := self._held.find(CALL_OPEN)) >= 0:
            body = self._held[start + len(CALL_OPEN) :].lstrip()
            parsed = self._parse(body, final, cut)
            if parsed is not None:
                items += [self._release(len(self._held[:start].rstrip())), parsed[0]]
                self._held, self._after_call = body[parsed[1] :], True
            elif final or not (body.startswith(("{", "<")) or not body):
                items.append(self._release(start + len(CALL_OPEN)))
            else:
                self._in_call = bool(body)
                break
        else:
            start = len(self._held) - begun(CALL_OPEN, self._held)
        items.append(self._release(len(self._held if final else self._held[:start].rstrip())))
        return [item for item in items if item != ""]

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        return text

    def _parse(self, body: str, final: bool, cut: bool) -> tuple[ToolCall, int] | None:
        """The call and its length. At the end, a tag may be missing or out of place."""
        if final and not cut:
            body += CALL_CLOSE
        if body.startswith("{"):
            return _json_call(body)
        parsed = self._xml_call(body, tidy=True)
        return self._xml_call(body, tidy=False) if parsed is None and final else parsed

    def _xml_call(self, body: str, tidy: bool) -> tuple[ToolCall, int] | None:
        if not (function := _FUNCTION.match(body)):
            return None
        name, at = function[1].strip(), function.end()
        schema = self._schemas.get(name, {})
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
