"""A request's tools, and the grammar that holds the model to them when the request demands it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kapitsa._server.fields import Fields, refuse, shown
from kapitsa._text.grammar import json_rule
from kapitsa._text.schemas import alternatives, properties_of, types_of, values_of
from kapitsa._text.tags import CALL_CLOSE, CALL_OPEN
from kapitsa._text.tool_calls import Form

_NAME = re.compile(r"[\w.:/-]{1,128}")
_STRING_KEYWORDS = ("pattern", "minLength", "maxLength")  # which the XML form cannot enforce
_VALUE_END = "\n</parameter>\n"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    schema: dict[str, Any]
    strict: bool

    @classmethod
    def read(cls, fields: Fields, schema_key: str) -> "Tool":
        name = fields.need("name", str)
        if not _NAME.fullmatch(name):
            refuse(fields.path("name"), f"must be letters, digits and _.:/-, not {shown(name)}")
        schema = fields.get(schema_key, dict) or {"type": "object", "properties": {}}
        return cls(name, fields.get("description", str), schema, bool(fields.get("strict", bool)))

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        function = {"name": self.name, **described, "parameters": self.schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()
    required: bool = False
    named: str | None = None  # the only one that may be called
    parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.schemas) < len(self.tools):
            refuse("tools", "must have different names")
        if self.named is not None and self.named not in self.schemas:
            refuse("tool_choice", f"names {shown(self.named)}, which is not among the tools")
        if self.required and not self.tools:
            refuse("tool_choice", "demands a call, but there are no tools")

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {tool.name: tool.schema for tool in self.tools}

    def grammar(self, form: Form, answer: dict[str, Any] | None) -> str | None:
        """None if the model is free. `answer` is the schema of a reply without calls."""
        if not (self.required or answer is not None or any(tool.strict for tool in self.tools)):
            return None
        rules = _Rules()
        write = rules.xml_call if form == "xml" else rules.json_call
        bodies = [write(tool) for tool in self.tools if self.named in (None, tool.name)]
        call = rules.add(f'"\\n" {rules.add(" | ".join(bodies))} {_quoted(CALL_CLOSE)}')
        calls = call
        if self.parallel and self.named is None:
            calls += f' ("\\n" {_quoted(CALL_OPEN)} {call})*'
        if self.required:
            start = f"{_quoted(CALL_OPEN)} {calls}"
        elif answer is not None:
            start = f"{_quoted(CALL_OPEN)} {calls} | {rules.add(json_rule(answer))}"
        else:
            start = f"TEXT | {rules.add(f'TEXT {_quoted(CALL_OPEN)}', lazy=True)} {calls}"
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *rules.lines])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    """Lark rules. Each method returns what refers to the ones that it adds."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._free_value = self.add(f"TEXT {_quoted(_VALUE_END)}", lazy=True)

    def add(self, body: str, lazy: bool = False) -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def json_call(self, tool: Tool) -> str:
        head = f'{{"name": {_quoted(tool.name)}, "arguments": '
        arguments = self.add(json_rule({"type": "object"} | tool.schema, not tool.strict))
        return f'{_quoted(head)} {arguments} "}}\\n"'

    def xml_call(self, tool: Tool) -> str:
        required = tool.schema.get("required")
        parts = [_quoted(f"<function={tool.name}>\n")]
        for key, schema in properties_of(tool.schema).items():
            head = _quoted(f"<parameter={key}>\n")
            optional = not (isinstance(required, list) and key in required)
            parts.append(f"({head} {self._xml_value(tool, schema)}){'?' if optional else ''}")
        return " ".join([*parts, _quoted("</function>\n")])

    def _xml_value(self, tool: Tool, schema: Any) -> str:
        kinds = alternatives(schema, tool.schema)
        types = types_of(kinds)
        if types and "string" not in types:
            shared = {
                key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema
            }
            return f"{self.add(json_rule(shared | schema, not tool.strict))} {_quoted(_VALUE_END)}"
        listed = [[None] if kind.get("type") == "null" else values_of(kind) for kind in kinds]
        if listed and all(listed):
            words = [
                v if isinstance(v, str) else json.dumps(v) for values in listed for v in values
            ]
            return self.add(" | ".join(_quoted(word + _VALUE_END) for word in words))
        for keyword in _STRING_KEYWORDS:
            if tool.strict and any(keyword in kind for kind in kinds):
                refuse("tools", f"cannot be strict about {keyword} in {tool.name}, with this model")
        return self._free_value
