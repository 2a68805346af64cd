"""Calls whose keys are bare, and whose strings stand unescaped between two markers.

<|tool_call>call:f{key:1,text:<|"|>a "word"<|"|>}<tool_call|>
"""

import re
from collections.abc import Sequence
from typing import Any

from kapitsa._text.calls.untagged import read_untagged
from kapitsa._text.calls.values import read_arguments
from kapitsa._text.cursor import Reader
from kapitsa._text.lark import Rules, quoted
from kapitsa._text.schemas import constraints_of, properties_of, referred, required_of
from kapitsa._text.tool_calls import NAME, Answer, CallFormat, Tool

_CLOSE, _QUOTE = "<tool_call|>", '<|"|>'
_BARE_KEY = re.compile(r"[\w.$@-]+")
_MOST_DEPTH = 6


class UnescapedCalls(CallFormat):
    opening = "<|tool_call>"
    markers = (opening, _CLOSE, _QUOTE)

    def is_in(self, template: str) -> bool:
        return self.opening in template

    def read(self, answer: Answer) -> Reader[None]:
        cursor = answer.cursor
        if not (yield from cursor.take(self.opening)):
            return (yield from read_untagged(answer))
        call = answer.begin(not (yield from cursor.take_after_spaces("call:")))
        call.set_name((yield from cursor.run(NAME)))
        yield from read_arguments(cursor, call, _QUOTE)
        yield from cursor.spaces()
        if not (yield from cursor.finished()):
            yield from cursor.need(_CLOSE)
        answer.deliver([call])

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            schema = rules.enforceable(tool)
            return f"{quoted(f'call:{tool.name}')} {_Grammar(rules, schema).rule(schema, 0)}"

        call = rules.add(f"{rules.any_of(map(body, tools))} {quoted(_CLOSE)}")
        return f"{call} ({quoted(self.opening)} {call})*" if parallel else call


class _Grammar:
    """A schema in this syntax. A part that says more than its shape is held to the schema as
    plain JSON, which the parser also reads."""

    def __init__(self, rules: Rules, root: dict[str, Any]) -> None:
        self._rules, self._root = rules, root
        self._known: dict[tuple[int, int], str] = {}

    def rule(self, schema: Any, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._known:
            own = self._own(schema, depth + 1) if depth < _MOST_DEPTH else None
            self._known[key] = self._rules.add(own) if own else self._rules.part(self._root, schema)
        return self._known[key]

    def _own(self, schema: Any, depth: int) -> str | None:
        match constraints_of(schema):
            case {"$ref": str(reference), **others} if not others:
                target = referred(self._root, reference)
                return None if target is None else self.rule(target, depth)
            case {"anyOf": list(kinds), **others} if not others and all(kinds):
                return " | ".join(self.rule(kind, depth) for kind in kinds)
            case {"type": "string", **others} if not others:
                return f"{quoted(_QUOTE)} {self._rules.text_until(_QUOTE)}"
            case {"type": "string", "enum": list(words), **others} if not others:
                return " | ".join(quoted(_QUOTE + w + _QUOTE) for w in words if isinstance(w, str))
            case {"type": "array", "items": dict(items), **others} if not others:
                item = self.rule(items, depth)
                return f'"[" ({item} ("," {item})*)? "]"'
            case {"type": "object", "properties": _, **others}:
                return self._object(schema, others, depth)
        return None

    def _object(self, schema: dict[str, Any], others: dict[str, Any], depth: int) -> str | None:
        properties, required = properties_of(schema), required_of(schema)
        if (
            others.keys() - {"required", "additionalProperties"}
            or others.get("additionalProperties")
            or required - properties.keys()
            or False in properties.values()
            or not all(map(_BARE_KEY.fullmatch, properties))
        ):
            return None
        first = later = ""  # the entries from here on, without and with a comma before them
        for key in sorted(properties, key=str.lower, reverse=True):  # the template's order
            entry = f"{quoted(key + ':')} {self.rule(properties[key], depth)}"
            if key in required:
                first, later = f"{entry} {later}", f'"," {entry} {later}'
            else:
                first = f"{entry} {later} | {first}" if first else f"({entry})?"
                later = f'("," {entry})? {later}'
            first, later = self._rules.add(first), self._rules.add(later)
        return f'"{{" {first} "}}"'
