"""Tools and their calls, and finding the calls in an answer as it streams."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kapitsa._chat.grammar.lark import Rules, json_rule, quoted
from kapitsa._chat.reply.cursor import Cursor, MalformedError, Reader
from kapitsa._chat.schemas import fits

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name

NAME = re.compile(r"[\w.:/-]*")
STREAMED_FROM = 128  # characters of arguments; a shorter call comes whole, or not at all
_NO_OPENING = re.compile(r"[^<{\[`]*")  # every way of opening a call starts with one of these


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    schema: dict[str, Any]
    strict: bool

    def for_template(self) -> "Declaration":
        return Declaration(self)


class Declaration(dict[str, Any]):
    """A tool as templates read it, from a caller that is going to parse the reply's calls."""

    def __init__(self, tool: Tool) -> None:
        described = {} if tool.description is None else {"description": tool.description}
        function = {"name": tool.name, **described, "parameters": tool.schema}
        super().__init__(type="function", function=function)
        self.tool = tool


def declared(tools: object) -> list[Tool]:
    """Those of a template's option `tools` that are Declarations."""
    listed = tools if isinstance(tools, list | tuple) else ()
    return [item.tool for item in listed if isinstance(item, Declaration)]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallBegun:
    name: str


@dataclass(frozen=True)
class ArgumentsPiece:
    text: str  # of JSON


@dataclass(frozen=True)
class CallDropped:
    """The call that was begun is malformed or cut off, and must not be run."""


Allows = Callable[[ToolCall], bool]  # a further check of a call that no grammar has held
Item = str | ToolCall | CallBegun | ArgumentsPiece | CallDropped


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class PendingCall:
    """A call that is being read."""

    def __init__(self, schemas: Schemas, sloppy: bool, allows: Allows) -> None:
        self._schemas, self._allows = schemas, allows
        self.name = ""
        self.arguments: dict[str, Any] = {}
        self.sloppy = sloppy  # it departs from its format, so it counts only if it fits its schema
        self.draft = ""  # the start of as_json(arguments), as far as that is known

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._schemas[self.name]

    def set_name(self, name: object) -> None:
        if not isinstance(name, str) or self.name:
            raise MalformedError
        if name not in self._schemas:  # a namespace may be missing, or be there in excess
            bare = name.removeprefix("functions.")
            meant = [own for own in self._schemas if bare in (own, own.partition(".")[2] or own)]
            if len(meant) != 1:
                raise MalformedError
            name, self.sloppy = meant[0], True
        self.name = name

    def write(self, piece: str) -> None:
        self.draft += piece

    def checked(self) -> ToolCall:
        if not self.name or (self.sloppy and not fits(self.arguments, self.schema)):
            raise MalformedError
        call = ToolCall(self.name, self.arguments)
        if self.sloppy and not self._allows(call):
            raise MalformedError
        return call


@dataclass(frozen=True)
class Answer:
    """What a format reads its calls from, and gives them to."""

    cursor: Cursor
    has_text: bool  # before the cursor, apart from calls
    begin: Callable[[bool], PendingCall]  # takes whether the call is sloppy
    deliver: Callable[[Sequence[PendingCall]], None]  # all or none; they end at the cursor


class CallFormat(ABC):
    """One way of writing calls. reply_format.py lists them."""

    opening: str  # of the first call
    markers: tuple[str, ...] = ()  # which may be special tokens
    own_tags: tuple[str, ...] = ()  # those that are tokens in the text of an assistant's message
    answer_opening = ""  # what comes before an answer that is no call

    @abstractmethod
    def is_in(self, template: str) -> bool:
        """Whether a chat template teaches it to its model."""

    @abstractmethod
    def read(self, answer: Answer) -> Reader[None]:
        """Delivers the calls at the cursor, or raises MalformedError. The search for further calls
        goes on from wherever it leaves the cursor."""

    @abstractmethod
    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """Lark for all that follows the opening: one call of these tools, or several."""

    def text_or_calls(self, rules: Rules, calls: str) -> str:
        """Lark for any text, in which an opening must be followed by `calls`."""
        return f"TEXT | {rules.text_until(self.opening)} {calls}"

    def json_or_calls(self, rules: Rules, calls: str, tools: Sequence[Tool], answer: object) -> str:
        """Lark for `calls` with their opening, or else an answer that fits this schema."""
        opening = quoted(self.answer_opening) if self.answer_opening else ""
        return f"{self.only_calls(calls)} | {opening} {rules.add(json_rule(rules.checker, answer))}"

    def only_calls(self, calls: str) -> str:
        return f"{quoted(self.opening)} {calls}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Earlier calls as text, for a template that would leave them out."""
        bodies = (as_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


class ToolCallParser:
    """Splits an answer into text and calls. What is no call of an offered tool stays in the text,
    so nothing is lost but the white space around calls. The text and the calls are the same however
    the answer is cut into pieces.

    Use either `feed`, for whole calls, or `stream`. There each ToolCall comes after a CallBegun and
    at least one ArgumentsPiece, and nothing else comes between them:

        for item in parser.stream(chunk.text, final, cut):
            match item:
                case str():                 # text
                case CallBegun(name):       # open a call, under a new id
                case ArgumentsPiece(text):  # add to its arguments
                case ToolCall():            # close it: it is whole, and its pieces have all come
                case CallDropped():         # close it as incomplete, and do not count it as a call

    The pieces join to `as_json(call.arguments)`. The last brace is held back until the call is
    certain, so the pieces of a dropped call are never valid JSON. All that the model wrote for a
    dropped call then comes as text. Only a call that is longer than STREAMED_FROM can be dropped.
    """

    def __init__(self, calls: CallFormat, schemas: Schemas, allows: Allows = bool) -> None:
        self._calls, self._schemas, self._allows = calls, schemas, allows
        self._cursor = Cursor()
        self._reader = self._read()
        self._items: list[Item] = []
        self._given = 0  # how much of the answer has become items
        self._has_text = self._after_call = False
        self._pending: PendingCall | None = None
        self._streamed = ""  # of its arguments

    def feed(self, text: str, final: bool = False, cut: bool = False) -> list[str | ToolCall]:
        """What is now certain. `cut` says that the model did not end the text itself."""
        return [item for item in self.stream(text, final, cut) if isinstance(item, str | ToolCall)]

    def stream(self, text: str, final: bool = False, cut: bool = False) -> list[Item]:
        self._cursor.text += text
        self._cursor.ended, self._cursor.cut = final, final and cut
        next(self._reader, None)
        call = self._pending
        if call and call.name and not call.sloppy and len(call.draft) > STREAMED_FROM:
            self._send(call.name, call.draft[:-1])
        items, self._items = self._items, []
        return items

    def _read(self) -> Reader[None]:
        cursor = self._cursor
        while (yield from cursor.more()):
            if not (yield from cursor.some(_NO_OPENING)):
                start = cursor.at
                try:
                    answer = Answer(cursor, self._has_text, self._begin, self._deliver)
                    yield from self._calls.read(answer)
                except MalformedError:
                    self._drop()
                    cursor.at = max(cursor.at, start + 1)
                else:
                    self._given = cursor.at
            self._release(cursor.text[self._given : cursor.at].rstrip())
        self._release(cursor.text[self._given :])

    def _release(self, text: str) -> None:
        self._given += len(text)
        if text := text.lstrip() if self._after_call else text:
            self._has_text, self._after_call = True, False
            if self._items and isinstance(self._items[-1], str):
                text = f"{self._items.pop()}{text}"
            self._items.append(text)

    def _begin(self, sloppy: bool) -> PendingCall:
        self._pending = PendingCall(self._schemas, sloppy, self._allows)
        return self._pending

    def _deliver(self, pending: Sequence[PendingCall]) -> None:
        for call in [item.checked() for item in pending]:
            if not (arguments := as_json(call.arguments)).startswith(self._streamed):
                self._drop()
            self._send(call.name, arguments)
            self._items.append(call)
            self._pending, self._streamed = None, ""
        self._given, self._after_call = self._cursor.at, True

    def _send(self, name: str, arguments: str) -> None:
        if not self._streamed:
            self._items.append(CallBegun(name))
        if piece := arguments[len(self._streamed) :]:
            self._items.append(ArgumentsPiece(piece))
        self._streamed = arguments

    def _drop(self) -> None:
        if self._streamed:
            self._items.append(CallDropped())
        self._pending, self._streamed = None, ""


def are_calls(text: str, form: CallFormat, schemas: Schemas) -> bool:
    """Whether a text holds nothing but calls that fit their schemas."""
    items = ToolCallParser(form, schemas).feed(text, final=True)
    return all(isinstance(i, ToolCall) and fits(i.arguments, schemas[i.name]) for i in items)
