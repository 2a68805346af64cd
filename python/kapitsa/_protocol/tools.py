"""A request's tools, and the grammar that holds the model to them when the request demands it."""

import json
import re
from dataclasses import astuple, dataclass
from typing import Any

from kapitsa import KapitsaError
from kapitsa._chat.grammar.lark import Rules
from kapitsa._chat.grammar.matcher import OVER_BYTES, Grammar, Grammars
from kapitsa._chat.reply.tool_calls import CallFormat, Tool, ToolCall, as_json
from kapitsa._chat.schemas import in_schema_order
from kapitsa._protocol.fields import ApiError, Fields, refuse, shown

_NAME = re.compile(r"[\w.:/-]{1,128}")


def read_tool(fields: Fields, schema_key: str) -> Tool:
    name = fields.need("name", str)
    if not _NAME.fullmatch(name):
        refuse(fields.path("name"), f"must be letters, digits and _.:/-, not {shown(name)}")
    strict = bool(fields.get("strict", bool))
    if not strict and not isinstance(fields.peek(schema_key), dict | None):  # as PHP writes {}
        fields.tolerance.overlook(fields.path(schema_key), "is not an object")
        fields.ignore(schema_key)
    schema = fields.get(schema_key, dict) or {"type": "object", "properties": {}}
    return Tool(name, fields.get("description", str), schema, strict)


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

    def grammar(
        self, grammars: Grammars, form: CallFormat, answer: dict[str, Any] | None
    ) -> Grammar | None:
        """None if the model is free. `answer` is the schema of a reply without calls."""
        if not (self.required or answer is not None or any(tool.strict for tool in self.tools)):
            return None
        key = json.dumps([astuple(self), answer, id(form)])
        return grammars.compiled(key, lambda checker: self._lark(Rules(checker), form, answer))

    def allows(self, call: ToolCall) -> bool:
        """Whether a strict tool's grammar would have."""
        tool = next(tool for tool in self.tools if tool.name == call.name)
        if not tool.strict:
            return True
        rules = Rules(Grammar(OVER_BYTES))
        text = as_json(in_schema_order(call.arguments, [tool.schema], tool.schema))
        return rules.checker.accepts(rules.grammar(rules.arguments(tool)), text)

    def _lark(self, rules: Rules, form: CallFormat, answer: dict[str, Any] | None) -> str:
        offered = [tool for tool in self.tools if self.named in (None, tool.name)]
        try:
            calls = form.grammar(rules, offered, self.parallel and self.named is None)
        except KapitsaError as error:
            raise ApiError(str(error), field="tools") from None
        if self.required:
            return rules.grammar(form.only_calls(calls))
        if answer is None:
            return rules.grammar(form.text_or_calls(rules, calls))
        return rules.grammar(form.json_or_calls(rules, calls, offered, answer))
