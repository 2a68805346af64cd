"""Calls whose keys are bare, and whose strings stand unescaped between two markers.

<|tool_call>call:f{key:1,text:<|"|>a "word"<|"|>}<tool_call|>
"""

import re
from collections.abc import Sequence
from typing import Any

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.cursor import MalformedError, Reader
from kapitsa._chat.reply.forms.llama import read_untagged
from kapitsa._chat.reply.forms.values import read_arguments
from kapitsa._chat.reply.tool_calls import NAME, Answer, CallFormat, Tool
from kapitsa._chat.schemas import constraints_of, properties_of, referred, required_of, values_of

_CLOSE, _QUOTE = "<tool_call|>", '<|"|>'
_BARE_KEY = re.compile(r"[\w.$@-]+")
_MOST_DEPTH = 8
_SHAPE = {
    "$ref",
    "anyOf",
    "type",
    "enum",
    "const",
    "items",
    "prefixItems",
    "properties",
    "required",
}
_SHAPE |= {"additionalProperties"}


class UnescapedCalls(CallFormat):
    opening = "<|tool_call>"
    markers = (opening, _CLOSE, _QUOTE)

    def is_in(self, template: str) -> bool:
        return self.opening in template

    def read(self, answer: Answer) -> Reader[None]:
        cursor = answer.cursor
        if not (yield from cursor.take(self.opening)):
            return (yield from read_untagged(answer))
        start, has_body = cursor.at, (yield from cursor.sees("call:"))
        try:
            yield from self._read_body(answer)
        except MalformedError:
            if has_body:  # if this is text, then so are the calls that its values quote
                yield from cursor.pass_block(start, self.opening, _CLOSE)
            raise

    def _read_body(self, answer: Answer) -> Reader[None]:
        cursor = answer.cursor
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
            arguments = _Grammar(rules, schema, tool.strict).rule(schema, 0)
            return f"{quoted(f'call:{tool.name}')} {arguments}"

        call = rules.add(f"{rules.any_of(map(body, tools))} {quoted(_CLOSE)}")
        return f"{call} ({quoted(self.opening)} {call})*" if parallel else call


class _Grammar:
    """A schema in this syntax. In a strict one, a part that says more than its shape is held to the
    schema as plain JSON, which the parser also reads."""

    def __init__(self, rules: Rules, root: dict[str, Any], strict: bool) -> None:
        self._rules, self._root, self._strict = rules, root, strict
        self._known: dict[tuple[int, int], str | None] = {}

    def rule(self, schema: Any, depth: int) -> str | None:
        """None if no value fits."""
        if (key := (id(schema), depth)) not in self._known:
            own = self._own(schema, depth + 1) if depth < _MOST_DEPTH else None
            self._known[key] = self._rules.add(own) if own else self._rules.part(self._root, schema)
        return self._known[key]

    def _own(self, schema: Any, depth: int) -> str | None:
        match {k: v for k, v in constraints_of(schema).items() if self._strict or k in _SHAPE}:
            case {"$ref": str(reference), **others} if not others:
                target = referred(self._root, reference)
                return None if target is None else self.rule(target, depth)
            case {"anyOf": list(kinds), **others} if not others:
                return " | ".join(filter(None, (self.rule(kind, depth) for kind in kinds)))
            case {"type": "string", **others} if not others:
                return f"{quoted(_QUOTE)} {self._rules.text_until(_QUOTE)}"
            case {"type": "string", **others} if others.keys() in ({"enum"}, {"const"}):
                words = (word for word in values_of(others) if isinstance(word, str))
                return " | ".join(quoted(_QUOTE + word + _QUOTE) for word in words)
            case {"type": "array", "items": dict(items), **others} if not others:
                item = self.rule(items, depth)
                return item and f'"[" ({item} ("," {item})*)? "]"'
            case {"type": "object", "properties": _, **others}:
                return self._object(schema, others, depth)
        return None

    def _object(self, schema: dict[str, Any], others: dict[str, Any], depth: int) -> str | None:
        properties, required = properties_of(schema), required_of(schema)
        if (
            others.keys() - {"required", "additionalProperties"}
            or others.get("additionalProperties")
            or required - properties.keys()
            or not all(map(_BARE_KEY.fullmatch, properties))
        ):
            return None
        first = later = ""  # the entries from here on, without and with a comma before them
        for key in sorted(properties, key=str.lower, reverse=True):  # the template's order
            if (value := self.rule(properties[key], depth)) is None:
                return None
            entry = f"{quoted(key + ':')} {value}"
            if key in required:
                first, later = f"{entry} {later}", f'"," {entry} {later}'
            else:
                first = f"{entry} {later} | {first}" if first else f"({entry})?"
                later = f'("," {entry})? {later}'
            first, later = self._rules.add(first), self._rules.add(later)
        return f'"{{" {first} "}}"'
