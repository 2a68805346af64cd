"""A call that is the whole answer. The token <|python_tag|> may come first.

{"name": "f", "parameters": {"key": 1}}
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar import strict
from kapitsa._chat.grammar.lark import Rules
from kapitsa._chat.reply.form import CallForm, Calls, Reader, call_object, read_call_object
from kapitsa._chat.tools import Tool, ToolCall, as_json, properties_of

_WRITTEN = re.compile(r'\{"name": .{0,120}"parameters": .{0,60}\barguments\b', re.DOTALL)


class Llama(CallForm):
    """These models are taught one call to a turn."""

    opening, openings, separator = "", ("<|python_tag|>",), None

    def is_in(self, template: str) -> bool:
        return _WRITTEN.search(template) is not None

    def bare_openings(self, names: Iterable[str], has_text: bool) -> Iterable[str]:
        return () if has_text else (f'{{"name": "{name}", "parameters"' for name in names)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{rules.space('')} {call_object(rules, tools, 'parameters')}"

    def or_json(
        self, rules: Rules, calls: str, tools: Sequence[Tool], answer: dict[str, Any]
    ) -> str:
        """As one schema, since both start alike and llguidance's lexer does not go back."""
        whole = strict.standalone(answer, answer)
        choices, definitions = whole.pop("allOf"), whole.pop("$defs", {})
        for at, tool in enumerate(tools):
            closed = {"additionalProperties": not properties_of(tool.schema)}
            try:
                schema = strict.enforceable(
                    rules.checker, closed | tool.schema | {"type": "object"}
                )
            except SchemaError:  # it is not strict, or `calls` would have failed
                schema = {"type": "object"}
            own = strict.standalone(schema, schema, f"tool{at}")
            definitions |= own.get("$defs", {})
            keys = {"name": {"const": tool.name}, "parameters": own["allOf"][0]}
            shape = {"required": list(keys), "additionalProperties": False}
            choices.append({"type": "object", "properties": keys, **shape})
        return rules.json(whole | {"anyOf": choices, "$defs": definitions})

    def read(self, calls: Calls) -> Reader[None]:
        calls.end_call((yield from read_call_object(calls)))

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(as_json({"name": c.name, "parameters": c.arguments}) for c in calls)
