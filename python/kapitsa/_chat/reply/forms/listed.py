"""Calls in a JSON list after a marker.

<|tool_call|>[{"name": "f", "arguments": {"key": 1}}]
"""

from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.cursor import MalformedError, Reader
from kapitsa._chat.reply.forms.llama import read_untagged
from kapitsa._chat.reply.forms.values import read_call_object
from kapitsa._chat.reply.tool_calls import Answer, CallFormat, Tool, ToolCall, as_json


def read_list(answer: Answer, closing: str, sloppy: bool) -> Reader[None]:
    """A list of calls, or one call without the brackets. The closing tag may be missing."""
    cursor = answer.cursor
    listed = yield from cursor.take_after_spaces("[")
    while True:
        call = answer.begin(sloppy or not listed)
        yield from read_call_object(cursor, call)
        after = yield from cursor.take_after_spaces(",", "]")
        if not after and listed:
            if not (yield from cursor.finished()):
                raise MalformedError
            call.sloppy = True
        answer.deliver([call])
        if after != "," or (yield from cursor.take_after_spaces("]")):
            break
    yield from cursor.take_after_spaces(closing)


class ListedCalls(CallFormat):
    def __init__(self, sign: str, opening: str, closing: str = "") -> None:
        """`sign` is what its templates hold."""
        self._sign, self.opening, self._closing = sign, opening, closing
        self.markers = self.own_tags = (opening, closing) if closing else (opening,)

    def is_in(self, template: str) -> bool:
        return self._sign in template

    def read(self, answer: Answer) -> Reader[None]:
        opening = yield from answer.cursor.take(self.opening, "<tool_call>")
        if not opening:
            yield from read_untagged(answer)
        elif opening == self.opening:
            yield from read_list(answer, self._closing, sloppy=False)
        else:  # small models often spell their marker so
            yield from read_list(answer, "</tool_call>", sloppy=True)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            head = f'{{"name": {quoted(tool.name)}, "arguments": '
            return f'{quoted(head)} {rules.arguments(tool)} "}}"'

        call = rules.any_of(map(body, tools))
        more = f'(", " {call})*' if parallel else ""
        return f'" "? "[" {call} {more} {quoted("]" + self._closing)}'

    def write(self, calls: Sequence[ToolCall]) -> str:
        listed = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return self.opening + as_json(listed) + self._closing
