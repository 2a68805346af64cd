"""Calls in a JSON list after a marker, as Granite 3, Mistral Nemo and Phi-4-mini write them.

<|tool_call|>[{"name": "f", "arguments": {"key": 1}}]
"""

from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.form import CallForm, Calls, Reader, call_object, read_call_object
from kapitsa._chat.tools import Tool, ToolCall, as_json


class Listed(CallForm):
    separator = None

    def __init__(self, sign: str, opening: str, closing: str = "") -> None:
        """`sign` is what its templates hold."""
        self._sign, self.opening, self._closing = sign, opening, closing
        self.openings = (opening, "<tool_call>")  # small models often spell their marker so
        self.markers = self.own_tags = (opening, closing) if closing else (opening,)

    def is_in(self, template: str) -> bool:
        return self._sign in template

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call, none = call_object(rules, tools), rules.space("")
        more = f'("," {rules.space(" ")} {call} {none})*' if parallel else ""
        closing = f"{none} {quoted(self._closing)}" if self._closing else ""
        return f'SPACE? "[" {none} {call} {none} {more} "]" {closing}'

    def read(self, calls: Calls) -> Reader[None]:
        after = yield from calls.cursor.need("[")
        while after != "]":
            arguments = yield from read_call_object(calls)
            after = yield from calls.cursor.need(",", "]")
            calls.end_call(arguments)
        if self._closing:
            yield from calls.cursor.close_with(self._closing)

    def write(self, calls: Sequence[ToolCall]) -> str:
        listed = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return self.opening + as_json(listed) + self._closing
