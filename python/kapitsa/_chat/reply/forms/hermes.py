"""JSON between tags: the commonest form, and the one for a template that shows none.

<tool_call>
{"name": "f", "arguments": {"key": 1}}
</tool_call>
"""

from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.form import CallForm, Calls, Reader, call_object, read_call_object
from kapitsa._chat.tools import Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_OTHER_SYNTAXES = ("<arg_key>", "<invoke ", "<tool_calls>[")  # whose models get the generic form


class Hermes(CallForm):
    opening, openings, separator = OPEN, (OPEN,), "\n"
    markers = own_tags = (OPEN, CLOSE)

    def is_in(self, template: str) -> bool:
        return OPEN in template and not any(tag in template for tag in _OTHER_SYNTAXES)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        line = rules.space("\n")
        return f"{line} {call_object(rules, tools)} {line} {quoted(CLOSE)}"

    def read(self, calls: Calls) -> Reader[None]:
        arguments = yield from read_call_object(calls)
        yield from calls.cursor.close_with(CLOSE)
        calls.end_call(arguments)
