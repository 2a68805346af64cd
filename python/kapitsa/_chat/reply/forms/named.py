"""Calls whose name stands before the JSON. Some models put [CALL_ID] and an id after the name.

[TOOL_CALLS]f[ARGS]{"key": 1}
"""

from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.cursor import MalformedError, Reader
from kapitsa._chat.reply.forms.listed import read_list
from kapitsa._chat.reply.forms.llama import read_untagged
from kapitsa._chat.reply.forms.values import read_arguments
from kapitsa._chat.reply.tool_calls import NAME, Answer, CallFormat, Tool, ToolCall, as_json

_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"


class NamedCalls(CallFormat):
    opening = "[TOOL_CALLS]"
    markers = own_tags = (opening, _ID, _ARGUMENTS)

    def is_in(self, template: str) -> bool:
        return self.opening in template and _ARGUMENTS in template

    def read(self, answer: Answer) -> Reader[None]:
        cursor = answer.cursor
        if not (yield from cursor.take(self.opening)):
            return (yield from read_untagged(answer))
        yield from cursor.spaces()
        if (yield from cursor.sees("[", "{")):
            return (yield from read_list(answer, "", sloppy=True))
        call = answer.begin(False)
        call.set_name((yield from cursor.run(NAME)))
        if (yield from cursor.take_after_spaces(_ID)):
            yield from cursor.run(NAME)
        call.sloppy |= not (yield from cursor.take_after_spaces(_ARGUMENTS))
        yield from read_arguments(cursor, call)
        yield from cursor.spaces()
        if not ((yield from cursor.finished()) or (yield from cursor.sees(self.opening))):
            raise MalformedError  # an unescaped quote may have ended the arguments too soon
        answer.deliver([call])

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        between = f"({quoted(_ID)} /[a-zA-Z0-9]{{9}}/)? {quoted(_ARGUMENTS)}"
        call = rules.any_of(f"{quoted(t.name)} {between} {rules.arguments(t)}" for t in tools)
        return f"{call} ({quoted(self.opening)} {call})*" if parallel else call

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{self.opening}{c.name}{_ARGUMENTS}{as_json(c.arguments)}" for c in calls)
