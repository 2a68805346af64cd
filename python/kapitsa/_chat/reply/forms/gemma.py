"""Calls whose keys are bare, and whose strings stand unescaped between two control tokens.

<|tool_call>call:f{key:1,text:<|"|>a "word"<|"|>}<tool_call|>
"""

import re
from collections.abc import Sequence
from typing import Any

from kapitsa._chat.grammar.lark import Arguments, Rules, is_plain_object, quoted
from kapitsa._chat.reply.form import BARE_KEY, NAME, CallForm, Calls, JsonReader, Reader
from kapitsa._chat.tools import (
    Tool,
    constraints_of,
    properties_of,
    referred,
    required_of,
    values_of,
)

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'


class Gemma(CallForm):
    opening, openings, quote = _OPEN, (_OPEN,), _QUOTE
    markers = (_OPEN, _CLOSE, _QUOTE)

    def is_in(self, template: str) -> bool:
        return _OPEN in template

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = (f"{quoted(f'call:{t.name}')} {_Arguments(rules, t).whole()}" for t in tools)
        return f"{rules.add(*bodies)} {rules.space('')} {quoted(_CLOSE)}"

    def read(self, calls: Calls) -> Reader[None]:
        cursor = calls.cursor
        yield from cursor.need("call:")
        calls.begin_call((yield from cursor.run(NAME)))
        arguments = yield from JsonReader(cursor, calls.write_arguments, _QUOTE).object()
        yield from cursor.close_with(_CLOSE)
        calls.end_call(arguments)


class _Arguments(Arguments):
    """A part of a strict schema that says more than its shape is held to it as plain JSON."""

    any_key, null = f"/{BARE_KEY}/", '"null" | "None"'  # its template writes the latter

    def __init__(self, rules: Rules, tool: Tool) -> None:
        super().__init__(rules, tool)
        self._token = rules.tokens.get(_QUOTE)
        self._quote = quoted(_QUOTE) if self._token is None else f"<[{self._token}]>"

    def key(self, key: str) -> str:
        return quoted(key) if re.fullmatch(BARE_KEY, key) else super().key(key)

    def string(self) -> str:
        if self._token is None:
            return self.rules.add(f"{self._quote} {self.rules.shortest(f'TEXT {self._quote}')}")
        return self.rules.add(f"{self._quote} TEXT {self._quote}")

    def words(self, words: list[str]) -> str:
        texts = [quoted(word) for word in words if word]
        inner = self.rules.add(*texts, kind="TERMINAL") + "?" * ("" in words) if texts else ""
        return f"{self._quote} {inner} {self._quote}"

    def can_write(self, schema: Any) -> bool:
        """It looks through references and unions, as the rules do."""
        kinds, waiting, seen = [], [schema], set()
        while waiting:
            if id(part := waiting.pop()) not in seen:
                seen.add(id(part))
                match constraints_of(part):
                    case {"$ref": str(reference), **others} if not others:
                        waiting.append(referred(self.root, reference))
                    case {"anyOf": list(choices), **others} if not others:
                        waiting += choices
                    case _:
                        kinds.append(part)
        plain = bool(kinds) and all(map(_is_plain, kinds))
        return plain and sum(kind["type"] in ("object", "array") for kind in kinds) <= 1


def _is_plain(kind: dict[str, Any]) -> bool:
    match constraints_of(kind):
        case {"type": "string", **others}:
            are_words = set(map(type, values_of(others))) == {str}
            return not others or (are_words and others.keys() in ({"enum"}, {"const"}))
        case {"type": "array", "items": dict(), **others}:
            return not others
        case {"type": "object"}:
            closed = not kind.get("additionalProperties") and bool(properties_of(kind))
            return (
                closed and is_plain_object(kind) and required_of(kind) <= properties_of(kind).keys()
            )
        case {"type": "null" | "boolean" | "integer" | "number", **others}:
            return not others
    return False
