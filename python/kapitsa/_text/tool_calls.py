"""Tools and their calls, and finding the calls in an answer as it streams."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kapitsa._text.lark import Rules
from kapitsa._text.tags import Tags, begun

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    schema: dict[str, Any]
    strict: bool

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        function = {"name": self.name, **described, "parameters": self.schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallFormat(ABC):
    """One way of writing calls. reply_format.py lists them."""

    tags: Tags

    @abstractmethod
    def is_in(self, template: str) -> bool:
        """Whether a chat template teaches it to its model."""

    @abstractmethod
    def may_begin(self, body: str) -> bool:
        """Whether this text, which follows the opening tag, may still become a call."""

    @abstractmethod
    def parse(self, body: str, schemas: Schemas, final: bool) -> tuple[ToolCall, int] | None:
        """The call after the opening tag, and its length with the closing one. `final` says that
        no more text will come."""

    @abstractmethod
    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """Lark for all that follows the first opening tag: one call of these tools, or several."""


class ToolCallParser:
    """The result is the same however the text is cut into pieces.

    A call is given when it is whole. One that is malformed or cut off stays in the text, so nothing
    is lost but the white space around calls.
    """

    def __init__(self, calls: CallFormat, schemas: Schemas) -> None:
        self._calls = calls
        self._open, self._close = calls.tags
        self._schemas = schemas
        self._held = ""
        self._after_call = False
        self._in_call = False

    def feed(self, text: str, final: bool = False, cut: bool = False) -> list[str | ToolCall]:
        """What is now certain. `cut` says that the model did not end the text itself."""
        self._held += text
        recent = self._held[-len(text) - len(self._close) :]
        if self._in_call and not final and self._close not in recent:
            return []
        self._in_call = False
        items: list[str | ToolCall] = []
        while (start := self._held.find(self._open)) >= 0:
            body = self._held[start + len(self._open) :].lstrip()
            ending = self._close if final and not cut else ""  # which a model may leave out
            parsed = self._calls.parse(body + ending, self._schemas, final)
            if parsed is not None:
                items += [self._release(len(self._held[:start].rstrip())), parsed[0]]
                self._held, self._after_call = body[parsed[1] :], True
            elif final or not self._calls.may_begin(body):
                items.append(self._release(start + len(self._open)))
            else:
                self._in_call = bool(body)
                break
        else:
            start = len(self._held) - begun(self._open, self._held)
        items.append(self._release(len(self._held if final else self._held[:start].rstrip())))
        return [item for item in items if item != ""]

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        return text
