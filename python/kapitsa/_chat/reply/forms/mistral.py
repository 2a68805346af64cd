"""Calls whose name stands before the JSON. Some models put [CALL_ID] and an id after the name.

[TOOL_CALLS]f[ARGS]{"key": 1}
"""

from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Arguments, Rules, quoted
from kapitsa._chat.reply.form import NAME, CallForm, Calls, JsonReader, Reader
from kapitsa._chat.tools import Tool, ToolCall, as_json

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(CallForm):
    opening, openings = _OPEN, (_OPEN,)
    markers = own_tags = (_OPEN, _ID, _ARGUMENTS)

    def is_in(self, template: str) -> bool:
        return _OPEN in template and _ARGUMENTS in template

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        between = f"({quoted(_ID)} /[a-zA-Z0-9]{{9}}/)? {quoted(_ARGUMENTS)} {rules.space('')}"
        return rules.add(
            *(f"{quoted(t.name)} {between} {Arguments(rules, t).whole()}" for t in tools)
        )

    def read(self, calls: Calls) -> Reader[None]:
        calls.begin_call((yield from calls.cursor.run(NAME)))
        yield from calls.cursor.until([_ARGUMENTS], str)
        calls.end_call((yield from JsonReader(calls.cursor, calls.write_arguments).object()))

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{_OPEN}{c.name}{_ARGUMENTS}{as_json(c.arguments)}" for c in calls)
