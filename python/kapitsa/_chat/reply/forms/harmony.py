"""The harmony format: a reply is a series of messages on channels. The prompt opens the first.

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>final<|message|>answer
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"key": 1}
"""

import re
from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.reply.cursor import MalformedError, Reader
from kapitsa._chat.reply.forms.values import read_arguments
from kapitsa._chat.reply.tags import Tags, begun
from kapitsa._chat.reply.tool_calls import NAME, Answer, CallFormat, Tool

START, _CHANNEL, _MESSAGE, _END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
ANALYSIS = Tags(f"{_CHANNEL}analysis{_MESSAGE}", _END)
_CALL = f"{_CHANNEL}commentary to="
_HEADER_STARTS = ("<|start|>", _CHANNEL, "to=")
_RECIPIENT = re.compile(rf"\bto=({NAME.pattern})")


class ChannelSplitter:
    """As ReasoningSplitter. The answer has no headers, except that a message to a tool keeps one,
    always in the form that HarmonyCalls reads."""

    def __init__(self) -> None:
        self._held = ""
        self._in_body = False
        self._side = 1  # where the body goes: 0 is the reasoning and 1 the answer
        self._begun = [False, False]
        self._separator = ""  # from the last message on that side

    def feed(self, text: str, final: bool = False, cut: bool = False) -> tuple[str, str]:
        self._held += text
        parts = ["", ""]
        while self._in_body or self._read_header(final, cut):
            body, ended, rest = self._held.partition(_END)
            if not ended and not final:
                body = body[: len(body) - begun(_END, body)]
            self._held = rest if ended else self._held[len(body) :]
            if body:
                parts[self._side] += self._separator + body
                self._begun[self._side], self._separator = True, ""
            if not ended:
                break
            self._in_body = False
        return parts[0], parts[1]

    def _read_header(self, final: bool, cut: bool) -> bool:
        """Whether a body has begun. Text that has no header is the answer."""
        start = self._held.lstrip()
        header, found, body = start.partition(_MESSAGE)
        if not start.startswith(_HEADER_STARTS):
            if not final and any(word.startswith(start) for word in _HEADER_STARTS):
                return False
            header, body = "", self._held
        elif not found:
            if not final or cut:
                return False
            header, body = "", self._held
        recipient = _RECIPIENT.search(header)
        self._side = int(bool(recipient) or f"{_CHANNEL}analysis" not in header)
        self._held = f"{_CALL}{recipient[1]}{_MESSAGE}{body}" if recipient else body
        self._in_body, self._separator = True, "\n\n" if self._begun[self._side] else ""
        return True


class HarmonyCalls(CallFormat):
    """A call is the last message of its reply."""

    opening = f"{START}{_CALL}functions."
    markers = (_CHANNEL, "<|start|>", _MESSAGE, _END, "<|constrain|>")
    answer_opening = f"{START}{_CHANNEL}final{_MESSAGE}"

    def is_in(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def read(self, answer: Answer) -> Reader[None]:
        cursor = answer.cursor
        yield from cursor.need(_CALL)
        call = answer.begin(not (yield from cursor.take("functions.")))
        call.set_name((yield from cursor.run(NAME)))
        yield from cursor.need(_MESSAGE)
        yield from read_arguments(cursor, call)
        spaces = yield from cursor.spaces()
        if not ((yield from cursor.finished()) or spaces.startswith("\n\n")):  # another message
            raise MalformedError
        answer.deliver([call])

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        rest = quoted(f" <|constrain|>json{_MESSAGE}")
        return rules.any_of(f"{quoted(t.name)} {rest} {rules.arguments(t)}" for t in tools)

    def text_or_calls(self, rules: Rules, calls: str) -> str:
        preamble = f"{quoted(f'{START}{_CHANNEL}commentary{_MESSAGE}')} {rules.text_until(_END)}"
        text = r"/([^<]|<+[^<|]|<+\|[^e<])*<*/"  # which cannot open a further message
        return f"({preamble})? ({quoted(self.answer_opening)} {text} | {self.only_calls(calls)})"
