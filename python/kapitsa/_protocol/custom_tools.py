"""OpenAI's custom tools, which take free text. The model sees a function of one string."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from llguidance import regex_to_lark

from kapitsa._base import checks
from kapitsa._base.errors import SchemaError
from kapitsa._base.forks import without_forks
from kapitsa._chat.grammar.matcher import OVER_BYTES, Grammar
from kapitsa._chat.reply.parser import STREAMED_FROM, ArgumentsPiece, CallBegun, CallDropped, Event
from kapitsa._chat.tools import ToolCall, as_json
from kapitsa._protocol.fields import Fields, refuse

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
        self._json = ""  # what has not been given out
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
        self.lark = self.field = ""
        form = fields.child("format")
        if form.choice("type", "text", "grammar", default="text") == "grammar":
            grammar = form.child("grammar") if "grammar" in form else form
            syntax = grammar.choice("syntax", "lark", "regex")
            definition, self.field = grammar.need("definition", str), grammar.path("definition")
            if len(checks.text(self.field, definition)) > _LONGEST_GRAMMAR:
                refuse(self.field, f"may have at most {_LONGEST_GRAMMAR} characters")
            self.description += f"\n\nThe input must match this {syntax} grammar:\n{definition}"
            is_lark = syntax == "lark"
            self.lark = definition if is_lark else f"start: /{regex_to_lark(definition, '')}/"

    def deliver(self, call: ToolCall) -> CustomCall | str:
        """A call whose input does not fit the tool's grammar comes back as text. It may take as
        long as compiling that grammar."""
        values = list(call.arguments.values())
        if len(values) == 1 and isinstance(text := values[0], str) and self._fits(text):
            return CustomCall(call.name, text)
        return as_json({"name": call.name, "arguments": call.arguments})

    def _fits(self, text: str) -> bool:
        return not self.field or Grammar(OVER_BYTES).accepts(self.lark, text)


def check_grammars(tools: Iterable[CustomTool]) -> None:
    """Each only once, and all within the limits of one."""
    checker = Grammar(OVER_BYTES)
    for lark, field in {tool.lark: tool.field for tool in tools if tool.field}.items():
        try:
            checker.accepts(lark, "")
        except SchemaError as error:
            refuse(field, f"cannot be used: {error}")


class CustomCalls:
    """Turns the events of one reply's calls of custom tools into their own."""

    def __init__(self, tools: Mapping[str, CustomTool], streams_input: bool) -> None:
        self._tools, self._streams_input = tools, streams_input
        self._input: InputReader | None = None  # of the call in progress

    def events(self, events: list[Event]) -> list[Event | CustomCall | InputPiece]:
        """It may wait for llguidance."""
        with without_forks():
            return [changed for event in events for changed in self._changed(event)]

    def _changed(self, event: Event) -> Iterator[Event | CustomCall | InputPiece]:
        match event:
            case CallBegun(name) if name in self._tools:
                self._input = InputReader(name)
            case ArgumentsPiece(text) if self._input:
                yield from self._input.feed(text) if self._streams_input else ()
            case ToolCall() | CallDropped() if self._input:
                result = (
                    self._tools[event.name].deliver(event) if isinstance(event, ToolCall) else ""
                )
                if self._input.begun and isinstance(result, str):
                    yield CallDropped()
                yield from [result] if result else ()
                self._input = None
            case _:
                yield event
