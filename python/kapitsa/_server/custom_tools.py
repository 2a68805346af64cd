"""OpenAI's custom tools, which take free text. The model sees a function of one string."""

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kapitsa._server.fields import Fields, refuse
from kapitsa._text.tool_calls import STREAMED_FROM, ToolCall, as_json

if TYPE_CHECKING:
    import llguidance

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_LONGEST_GRAMMAR = 1 << 16
_BEFORE_INPUT = re.compile(r'\{"[^"\\]*": "')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u.{4}|\\[^u])*')


@dataclass(frozen=True)
class CustomCall:
    name: str
    input: str


@dataclass(frozen=True)
class InputPiece:
    """Of a long call. A CustomCall or a CallDropped follows the last one."""

    name: str
    text: str


class InputReader:
    """Finds a call's input in the pieces of its arguments, once they are long."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._json = ""  # what has not been told
        self.begun = False

    def feed(self, piece: str) -> list[InputPiece]:
        self._json += piece
        if not self.begun:
            if len(self._json) <= STREAMED_FROM or not (start := _BEFORE_INPUT.match(self._json)):
                return []
            self.begun, self._json = True, self._json[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._json)
        assert whole is not None
        self._json = self._json[whole.end() :]
        return [InputPiece(self._name, json.loads(f'"{whole[0]}"'))] if whole[0] else []


class CustomTool:
    def __init__(self, fields: Fields) -> None:
        self.description = fields.get("description", str) or ""
        self._matcher: llguidance.LLMatcher | None = None
        form = fields.child("format")
        if form.choice("type", "text", "grammar", default="text") == "grammar":
            grammar = form.child("grammar") if "grammar" in form else form
            syntax = grammar.choice("syntax", "lark", "regex")
            definition = grammar.need("definition", str)
            self.description += f"\n\nThe input must match this {syntax} grammar:\n{definition}"
            self._matcher = _matcher(grammar.path("definition"), syntax, definition)

    def deliver(self, call: ToolCall) -> CustomCall | str:
        """A call whose input does not fit the tool's grammar comes back as text."""
        values = list(call.arguments.values())
        if len(values) == 1 and isinstance(text := values[0], str) and self._fits(text):
            return CustomCall(call.name, text)
        return as_json({"name": call.name, "arguments": call.arguments})

    def _fits(self, text: str) -> bool:
        if self._matcher is None:
            return True
        matcher, data = self._matcher.deep_copy(), list(text.encode(errors="replace"))
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def _matcher(field: str, syntax: str, definition: str) -> "llguidance.LLMatcher":
    try:
        from llguidance import LLMatcher, LLTokenizer
    except ImportError:
        refuse(field, "needs llguidance: install kapitsa[grammar]")
    if len(definition) > _LONGEST_GRAMMAR:
        refuse(field, f"may have at most {_LONGEST_GRAMMAR} characters")
    read = LLMatcher.grammar_from_lark if syntax == "lark" else LLMatcher.grammar_from_regex
    matcher = LLMatcher(LLTokenizer("byte"), read(definition), log_level=0)
    if matcher.is_error():
        refuse(field, f"cannot be used: {matcher.get_error().splitlines()[0][:300]}")
    return matcher
