"""Calls in a Python list, as LFM2 writes them. Values may be spelled as in Python or as in JSON.

<|tool_call_start|>[f(text='a word', count=1), g()]<|tool_call_end|>
"""

import re
from collections.abc import Sequence
from typing import Any

from kapitsa._chat.grammar.lark import Arguments, ObjectSyntax, Rules, is_plain_object, quoted
from kapitsa._chat.reply.form import NAME, CallForm, Calls, JsonReader, Reader, Write
from kapitsa._chat.tools import Tool, ToolCall, as_json, properties_of, required_of

_OPEN, _CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
_SIGNS = (_OPEN, "<|tool_list_start|>", "List of tools: [")  # most templates write no calls
_KEYWORD = re.compile("[A-Za-z0-9_.-]*")
_SINGLE_QUOTED = r"""/'([^'\\]|\\(["'\\\/bfnrt]|u[0-9a-fA-F]{4}))*'/"""
_UNESCAPED = re.compile(r"[^'\\]*")
_CONSTANTS = {"True": True, "False": False, "None": None}


def _keyword(key: str) -> str:
    """One that Python could not write is quoted."""
    return key if key and _KEYWORD.fullmatch(key) else as_json(key)


class Pythonic(CallForm):
    opening, openings, separator = _OPEN, (_OPEN,), None
    markers = own_tags = (_OPEN, _CLOSE)

    def is_in(self, template: str) -> bool:
        return any(sign in template for sign in _SIGNS)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call = rules.add(*(f"{quoted(t.name)} {_Arguments(rules, t).whole()}" for t in tools))
        none = rules.space("")
        more = f'("," {rules.space(" ")} {call} {none})*' if parallel else ""
        return f'{none} "[" {none} {call} {none} {more} "]" {none} {quoted(_CLOSE)}'

    def read(self, calls: Calls) -> Reader[None]:
        cursor = calls.cursor
        after = yield from cursor.need("[")
        while after != "]":
            yield from cursor.spaces()
            calls.begin_call((yield from cursor.run(NAME)))
            arguments = yield from _PythonReader(cursor, calls.write_arguments).arguments()
            after = yield from cursor.need(",", "]")
            calls.end_call(arguments)
        yield from cursor.close_with(_CLOSE)

    def write(self, calls: Sequence[ToolCall]) -> str:
        def written(call: ToolCall) -> str:
            pairs = (f"{_keyword(key)}={as_json(value)}" for key, value in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return f"{_OPEN}[{', '.join(map(written, calls))}]{_CLOSE}"


class _Arguments(Arguments):
    """The values of a strict tool are JSON, so that all of its schema holds."""

    any_key = f"(STRING | {_SINGLE_QUOTED})"

    def whole(self) -> str:
        if not self.tool.strict:
            return super().whole()
        keys, others = properties_of(self.root).keys(), self.root.get("additionalProperties")
        closed = others is False or ("properties" in self.root and not others)
        if closed and is_plain_object(self.root) and required_of(self.root) <= keys:
            return self._object([self.root], 0)
        return f'"(**" {super().whole()} ")"'

    def syntax(self, depth: int) -> ObjectSyntax:
        if depth > 0:
            return super().syntax(depth)
        any_keyword = f"/{_KEYWORD.pattern.removesuffix('*')}+/"
        return ObjectSyntax('"("', '"="', '")"', lambda key: quoted(_keyword(key)), any_keyword)

    def key(self, key: str) -> str:
        return f"({' | '.join(_spellings(key))})"

    def string(self) -> str:
        either = self.rules.add("STRING", _SINGLE_QUOTED, kind="TERMINAL")
        return "STRING" if self.rules.demanded else either  # of which only the first takes bounds

    def words(self, words: list[str]) -> str:
        return self.rules.add(*(own for word in words for own in _spellings(word)), kind="TERMINAL")

    def _choices(self, kinds: list[dict[str, Any]], depth: int) -> list[str]:
        choices = super()._choices(kinds, depth)
        own = (name for name, value in _CONSTANTS.items() if quoted(as_json(value)) in choices)
        return [*choices, *map(quoted, own)]


def _spellings(text: str) -> list[str]:
    inner = as_json(text)[1:-1].replace('\\"', '"').replace("'", "\\'")
    return [quoted(as_json(text)), *[quoted(f"'{inner}'")] * ("\\" not in text)]


class _PythonReader(JsonReader):
    def arguments(self) -> Reader[dict[str, Any]]:
        cursor, entries = self._cursor, dict[str, Any]()
        yield from cursor.need("(")
        if (yield from cursor.take("**")):
            entries = yield from self.object()
            yield from cursor.need(")")
            return entries
        self._write("{")
        yield from cursor.spaces()
        after = yield from cursor.take(")")
        while after != ")":
            yield from cursor.spaces()
            is_quoted = yield from cursor.take('"')
            key = yield from (self._string(str) if is_quoted else cursor.run(_KEYWORD))
            yield from cursor.need("=")
            self._write(f"{', ' * bool(after)}{as_json(key)}: ")
            entries[key] = yield from self.value()
            after = yield from cursor.need(",", ")")
        self._write("}")
        return entries

    def value(self, depth: int = 0) -> Reader[Any]:
        yield from self._cursor.spaces()
        if (yield from self._cursor.take("'")):
            return (yield from self._single_quoted(self._write))
        if name := (yield from self._cursor.take(*_CONSTANTS)):
            self._write(as_json(_CONSTANTS[name]))
            return _CONSTANTS[name]
        return (yield from super().value(depth))

    def key(self) -> Reader[str]:
        yield from self._cursor.spaces()
        if not (yield from self._cursor.take("'")):
            return (yield from super().key())
        key = yield from self._single_quoted(str)
        yield from self._cursor.need(":")
        return key

    def _single_quoted(self, write: Write) -> Reader[str]:
        cursor, pieces = self._cursor, []
        write('"')
        while not (yield from cursor.take("'")):
            piece = (yield from cursor.some(_UNESCAPED)) or (yield from cursor.take("\\'"))[1:]
            pieces.append(piece or (yield from self._escape()))
            write(as_json(pieces[-1])[1:-1])
        write('"')
        return "".join(pieces)
