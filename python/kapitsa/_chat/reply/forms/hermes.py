"""Calls between <tool_call> tags, the commonest form.

    <tool_call>
    {"name": "f", "arguments": {"key": 1}}
    </tool_call>

Between the tags stands JSON, or the XML of xml_body.py.
"""

from abc import abstractmethod
from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.cursor import MalformedError, Reader
from kapitsa._chat.reply.forms import qwen_xml as xml_body
from kapitsa._chat.reply.forms.listed import read_list
from kapitsa._chat.reply.forms.llama import FENCE, read_untagged, take_fence
from kapitsa._chat.reply.forms.values import read_call_object
from kapitsa._chat.reply.tool_calls import Answer, CallFormat, PendingCall, Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_OTHER_SYNTAXES = ("<arg_key>", "<invoke ", "<tool_calls>[")  # whose models get the generic form


class _TaggedCalls(CallFormat):
    """A model that was taught one form may slip into the other, so both are read."""

    opening = _OPEN
    markers = own_tags = (_OPEN, _CLOSE)

    def read(self, answer: Answer) -> Reader[None]:
        cursor, start = answer.cursor, answer.cursor.at
        if (yield from cursor.take(_OPEN)):
            yield from cursor.spaces()
            start, has_body = cursor.at, (yield from cursor.sees("{", "[", "<function", FENCE))
            try:
                return (yield from _read_body(answer, opened=True))
            except MalformedError:
                if has_body:  # if this is text, then so are the calls that its values quote
                    yield from cursor.pass_block(start, _OPEN, _CLOSE)
                raise
        if not answer.has_text:
            try:
                return (yield from read_untagged(answer))
            except MalformedError:
                cursor.at = start
        if not (cursor.starts_line or not answer.has_text):
            raise MalformedError
        yield from _read_body(answer, opened=False)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = rules.any_of(self._body(rules, tool) for tool in tools)
        call = rules.add(f'"\\n" {bodies} {quoted(_CLOSE)}')
        return f'{call} ("\\n" {quoted(_OPEN)} {call})*' if parallel else call

    @abstractmethod
    def _body(self, rules: Rules, tool: Tool) -> str: ...


def _read_body(answer: Answer, opened: bool) -> Reader[None]:
    cursor = answer.cursor
    if opened and (yield from cursor.sees("[")):
        return (yield from read_list(answer, _CLOSE, sloppy=True))
    if (yield from cursor.sees("<")):
        call = answer.begin(not opened)
        yield from xml_body.read(cursor, call)
        return answer.deliver([call])
    fenced = opened and (yield from take_fence(cursor))
    calls = [(yield from _read_object(answer, sloppy=fenced or not opened))]
    while opened and (yield from cursor.sees("{")):  # several between one pair of tags
        calls[0].sloppy = True
        calls.append((yield from _read_object(answer, sloppy=True)))
    if fenced:
        yield from cursor.need(FENCE)
    if not (yield from cursor.take_after_spaces(_CLOSE)):
        if not opened:
            raise MalformedError
        if not (yield from cursor.finished()):
            if not (yield from cursor.sees(_OPEN)):
                raise MalformedError
            calls[-1].sloppy = True
    answer.deliver(calls)


def _read_object(answer: Answer, sloppy: bool) -> Reader[PendingCall]:
    """With a brace too many at either end, and a separator after it."""
    cursor, call = answer.cursor, answer.begin(sloppy)
    if (yield from cursor.sees("{{")):  # as some templates show it
        call.sloppy = bool((yield from cursor.take("{")))
    yield from read_call_object(cursor, call, _CLOSE)
    for extra in (("}",), (",", ";")):
        call.sloppy |= bool((yield from cursor.take_after_spaces(*extra)))
    yield from cursor.spaces()
    return call


class JsonCalls(_TaggedCalls):
    def is_in(self, template: str) -> bool:
        return _OPEN in template and not any(tag in template for tag in _OTHER_SYNTAXES)

    def _body(self, rules: Rules, tool: Tool) -> str:
        head = f'{{"name": {quoted(tool.name)}, "arguments": '
        return f'{quoted(head)} {rules.arguments(tool)} "}}\\n"'


class XmlCalls(_TaggedCalls):
    def is_in(self, template: str) -> bool:
        return _OPEN in template and "<function=" in template

    def _body(self, rules: Rules, tool: Tool) -> str:
        return xml_body.grammar(rules, tool)
