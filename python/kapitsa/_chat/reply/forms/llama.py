"""Calls that nothing marks: some models' own form, and others' when they forget their tags.

{"name": "f", "parameters": {"key": 1}}
"""

import re
from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, enforceable_answer, quoted
from kapitsa._chat.reply.cursor import Cursor, MalformedError, Reader
from kapitsa._chat.reply.forms.values import read_call_object
from kapitsa._chat.reply.tool_calls import Answer, CallFormat, PendingCall, Tool, ToolCall, as_json

FENCE = "```"
_WRONG_TAGS = ("<tools>", "<function_call>")
_WRITTEN = re.compile(r'\{"name": .{0,120}"parameters": .{0,60}\barguments\b', re.DOTALL)
_LANGUAGE = re.compile(r"\w*")


def take_fence(cursor: Cursor) -> Reader[bool]:
    if fenced := (yield from cursor.take(FENCE)):
        yield from cursor.run(_LANGUAGE)
        yield from cursor.spaces()
    return bool(fenced)


def read_untagged(answer: Answer) -> Reader[None]:
    """Calls that are all of the answer, perhaps in lists, code fences or the wrong tags. Beside
    other text they could be examples."""
    cursor, calls = answer.cursor, list[PendingCall]()
    if answer.has_text:
        raise MalformedError
    while not (calls and (yield from cursor.finished())):
        fence = FENCE if (yield from take_fence(cursor)) else ""
        tag = yield from cursor.take(*_WRONG_TAGS)
        listed = yield from cursor.take_after_spaces("[")
        while True:
            calls.append(answer.begin(True))
            if not (yield from read_call_object(cursor, calls[-1])):
                raise MalformedError
            yield from cursor.take_after_spaces(",", ";")
            yield from cursor.spaces()
            if not (yield from cursor.sees("{")):
                break
        for closing in ("]" if listed else "", tag.replace("<", "</"), fence):
            if closing:
                yield from cursor.need(closing)
                yield from cursor.spaces()
    answer.deliver(calls)


class BareCalls(CallFormat):
    """The special token <|python_tag|> may come first, and has no text."""

    opening = '{"name": '

    def is_in(self, template: str) -> bool:
        return _WRITTEN.search(template) is not None

    def read(self, answer: Answer) -> Reader[None]:
        cursor = answer.cursor
        if answer.has_text or not (yield from cursor.sees("{")):
            return (yield from read_untagged(answer))
        call = answer.begin(False)
        if not (yield from read_call_object(cursor, call)):
            raise MalformedError
        if not (
            (yield from cursor.take_after_spaces(";"))
            or (yield from cursor.sees("{"))
            or (yield from cursor.finished())
        ):
            raise MalformedError
        answer.deliver([call])

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """These models are taught one call to a turn."""
        heads = (quoted(f'{quoted(tool.name)}, "parameters": ') for tool in tools)
        bodies = (f'{head} {rules.arguments(t)} "}}"' for head, t in zip(heads, tools, strict=True))
        return rules.any_of(bodies)

    def text_or_calls(self, rules: Rules, calls: str) -> str:
        return rf"/\s*[^{{\s](?s:.*)/ | {self.only_calls(calls)}"

    def json_or_calls(self, rules: Rules, calls: str, tools: Sequence[Tool], answer: object) -> str:
        """As one schema, since both start alike and llguidance's lexer does not go back."""
        schemas = {"answer": enforceable_answer(rules.checker, answer)}
        choices: list[object] = [{"$ref": "#/$defs/answer"}]
        for at, tool in enumerate(tools):
            schemas[f"tool{at}"] = rules.enforceable(tool)
            keys = {"name": {"const": tool.name}, "parameters": {"$ref": f"#/$defs/tool{at}"}}
            closed = {"required": list(keys), "additionalProperties": False}
            choices.append({"type": "object", "properties": keys, **closed})
        return rules.json_with({"anyOf": choices}, schemas)

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(as_json({"name": c.name, "parameters": c.arguments}) for c in calls)
