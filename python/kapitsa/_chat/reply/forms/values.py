"""Reads JSON as models write it, and the objects that hold a call."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from kapitsa._chat.reply.cursor import Cursor, MalformedError, Reader, read_whole
from kapitsa._chat.reply.tool_calls import PendingCall, as_json
from kapitsa._chat.schemas import properties_of

_MOST_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"""[^:,{}\[\]<"'\n]*""")
_PLAIN = re.compile(r"""[^"'\\<]*""")
_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_ESCAPES = {f"\\{letter}": json.loads(f'"\\{letter}"') for letter in '"\\/bfnrt'}
_ARGUMENTS = ("arguments", "parameters")
_HEX = "0123456789abcdefABCDEF"


def _ignore(_: object = None) -> None:
    pass


class Values:
    """Raw line breaks in strings count as JSON. Single quotes, Python's words, bare keys and a
    comma too many are sloppy. A repeated key or an unknown escape has two readings, and is refused.

    With `raw_quote`, keys are bare and a string may stand unescaped between two of those.
    """

    def __init__(
        self,
        cursor: Cursor,
        write: Callable[[str], None] = _ignore,  # gets as_json of the value, piece by piece
        on_sloppy: Callable[[], None] = _ignore,
        raw_quote: str = "",
    ) -> None:
        self._cursor, self._write, self._on_sloppy = cursor, write, on_sloppy
        self._raw_quote = raw_quote
        self._quotes = ('"', "'", raw_quote) if raw_quote else ('"', "'")

    def value(self, depth: int = 0) -> Reader[Any]:
        opening = yield from self._cursor.take_after_spaces("{", "[", *self._quotes)
        if depth > _MOST_DEPTH:
            raise MalformedError
        if opening in ("{", "["):
            return (yield from (self._object if opening == "{" else self._array)(depth + 1))
        if opening:
            return (yield from self._string(opening, self._write))
        value = self._word((yield from self._cursor.run(_WORD)))
        self._write(as_json(value))
        return value

    def key(self) -> Reader[str]:
        """With its colon."""
        if quote := (yield from self._cursor.take_after_spaces(*self._quotes)):
            key = yield from self._string(quote, _ignore)
        elif not (key := (yield from self._cursor.run(_BARE_KEY)).strip()):
            raise MalformedError
        elif not self._raw_quote:
            self._on_sloppy()
        yield from self._cursor.spaces()
        yield from self._cursor.need(":")
        return key

    def closes(self, closing: str, first: bool) -> Reader[bool]:
        """Takes the closing bracket, or the comma before another entry."""
        if (yield from self._cursor.take_after_spaces(closing)):
            return True
        if first:
            return False
        yield from self._cursor.need(",")
        if closed := (yield from self._cursor.take_after_spaces(closing)):
            self._on_sloppy()
        return bool(closed)

    def _object(self, depth: int) -> Reader[dict[str, Any]]:
        entries: dict[str, Any] = {}
        self._write("{")
        while not (yield from self.closes("}", first=not entries)):
            if (key := (yield from self.key())) in entries:
                raise MalformedError
            self._write(f"{', ' if entries else ''}{as_json(key)}: ")
            entries[key] = yield from self.value(depth)
        self._write("}")
        return entries

    def _array(self, depth: int) -> Reader[list[Any]]:
        items: list[Any] = []
        self._write("[")
        while not (yield from self.closes("]", first=not items)):
            self._write(", " if items else "")
            items.append((yield from self.value(depth)))
        self._write("]")
        return items

    def _word(self, word: str) -> Any:
        if word in _WORDS:
            return _WORDS[word]
        if word in _PYTHON_WORDS:
            self._on_sloppy()
            return _PYTHON_WORDS[word]
        if not _NUMBER.fullmatch(word) or (number := json.loads(word)) in (math.inf, -math.inf):
            raise MalformedError
        return number

    def _string(self, quote: str, write: Callable[[str], None]) -> Reader[str]:
        cursor, pieces = self._cursor, []
        if quote == "'":
            self._on_sloppy()
        write('"')
        while not (yield from cursor.take(quote)):
            if quote != self._raw_quote and (yield from cursor.sees("\\")):
                piece = yield from self._escape()
            else:
                piece = (yield from cursor.some(_PLAIN)) or (yield from cursor.need(*"\"'\\<"))
            pieces.append(piece)
            write(as_json(piece)[1:-1])
        write('"')
        return "".join(pieces)

    def _escape(self) -> Reader[str]:
        if (yield from self._cursor.take("\\'")):
            self._on_sloppy()
            return "'"
        if escape := (yield from self._cursor.take(*_ESCAPES)):
            return str(_ESCAPES[escape])
        units = yield from self._code_unit()
        if units[0] in range(0xD8, 0xDC):
            units += yield from self._code_unit()
        try:
            return units.decode("utf-16-be")
        except UnicodeDecodeError:
            raise MalformedError from None

    def _code_unit(self) -> Reader[bytes]:
        yield from self._cursor.need("\\u")
        digits = ""
        while len(digits) < 4:
            digits += yield from self._cursor.need(*_HEX)
        return bytes.fromhex(digits)


def whole_value(text: str) -> Any:
    """The value that is all of a text. Raises MalformedError."""
    cursor = Cursor(text.strip(), ended=True)
    value = read_whole(Values(cursor).value())
    if cursor.at < len(cursor.text):
        raise MalformedError
    return value


def _values(cursor: Cursor, call: PendingCall, write: bool, raw_quote: str = "") -> Values:
    def on_sloppy() -> None:
        call.sloppy = True

    return Values(cursor, call.write if write else _ignore, on_sloppy, raw_quote)


def read_arguments(cursor: Cursor, call: PendingCall, raw_quote: str = "") -> Reader[None]:
    """An object, which may come inside a string."""
    yield from cursor.spaces()
    is_object = bool((yield from cursor.sees("{")))
    value = yield from _values(cursor, call, is_object, raw_quote).value()
    if value in (None, ""):
        value, call.sloppy = {}, True
    call.arguments = whole_value(value) if isinstance(value, str) else value
    if not isinstance(call.arguments, dict):
        raise MalformedError


def read_call_object(cursor: Cursor, call: PendingCall, closing_tag: str = "") -> Reader[bool]:
    """{"name": ..., "arguments": ...}, whose last brace may be missing before `closing_tag`.
    Returns whether it has arguments. Any other key could be an argument that would be lost."""
    values, has_arguments, first = _values(cursor, call, write=False), False, True
    yield from cursor.spaces()
    yield from cursor.need("{")
    while not (yield from values.closes("}", first)):
        key, first = (yield from values.key()), False
        if key == "name":
            call.set_name((yield from values.value()))
        elif not has_arguments and _holds_arguments(key, call):
            call.sloppy |= key not in _ARGUMENTS
            yield from read_arguments(cursor, call)
            has_arguments = True
        elif key == "function" and not (call.name or has_arguments):  # as OpenAI's API wraps it
            call.sloppy = True
            has_arguments = yield from _read_wrapped(call, values)
        elif key not in ("id", "type") or not isinstance((yield from values.value()), str):
            raise MalformedError
        yield from cursor.spaces()
        if closing_tag and (yield from cursor.sees(closing_tag)):
            call.sloppy = True
            break
    call.sloppy |= not has_arguments
    return has_arguments


def _holds_arguments(key: str, call: PendingCall) -> bool:
    """Another API's name for them counts only where it cannot be an argument itself."""
    if key in ("args", "input") and call.name:
        return bool(listed := properties_of(call.schema)) and key not in listed
    return key in _ARGUMENTS


def _read_wrapped(call: PendingCall, values: Values) -> Reader[bool]:
    match (yield from values.value()):
        case str(name):
            call.set_name(name)
            return False
        case {"name": name, "arguments": dict(arguments), **others} if not others:
            call.set_name(name)
            call.arguments = arguments
            return True
    raise MalformedError
