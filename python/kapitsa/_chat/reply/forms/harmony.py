"""The harmony format: a reply is a series of messages on channels. The prompt opens the first.

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>final<|message|>answer
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"key": 1}
"""

import re
from collections.abc import Sequence

from kapitsa._chat.grammar.lark import Arguments, Rules, quoted
from kapitsa._chat.reply.form import NAME, CallForm, Calls, JsonReader, Reader, Tags
from kapitsa._chat.reply.parser import ReplyParser
from kapitsa._chat.tools import Tool

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
ASSISTANT = f"{_START}assistant"
ANALYSIS = Tags(f"{_CHANNEL}analysis{_MESSAGE}", _END)
_AFTER_NAME = (
    r"/( ?<\|channel\|>(commentary|analysis))? ?(<\|constrain\|> ?)?(json|code)?<\|message\|>/"
)
_IN_HEADER = re.compile("[^<t]*")
_IN_BODY = re.compile("[^<[]*")


class Harmony(CallForm):
    """A call opens with the "to=" of a header."""

    opening, separator = f"{ASSISTANT}{_CHANNEL}commentary to=", None
    markers = (_CHANNEL, _START, _MESSAGE, _END, "<|constrain|>")
    answer_opening = f"{ASSISTANT}{_CHANNEL}final{_MESSAGE}"

    def is_in(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        rest = (
            quoted(f" <|constrain|>json{_MESSAGE}") if rules.demanded else f"{_AFTER_NAME} SPACE?"
        )
        calls = (
            f"{quoted(f'functions.{t.name}')} {rest} {Arguments(rules, t).whole()}" for t in tools
        )
        return rules.add(*calls, *([] if rules.demanded else ['"assistant" TEXT']))

    def read(self, calls: Calls) -> Reader[None]:
        cursor = calls.cursor
        if (yield from cursor.need("functions.", "assistant")) == "functions.":
            name = yield from cursor.run(NAME)
            calls.begin_call(name)
            yield from cursor.until([_MESSAGE], str)
            calls.end_call((yield from JsonReader(cursor, calls.write_arguments).object()))


class HarmonyParser(ReplyParser):
    def read_free(self) -> Reader[None]:
        """Text that has no header is the answer."""
        cursor = self.cursor
        if self.state == "answer":  # the prompt has written the header
            yield from self._read_body(reasoning=False)
        while (yield from cursor.more()):
            space = yield from self.skip_to_tag()
            if (yield from cursor.sees("to=")) or cursor.control or (yield from self._sees_tag()):
                if (header := (yield from self._read_header())) is not None:
                    yield from self._read_body(f"{_CHANNEL}analysis" in header)
            else:
                self.add_text(space)
                yield from self._read_body(reasoning=False)

    def _sees_tag(self) -> Reader[bool]:
        tags = (tag for tag in (_START, _CHANNEL, _END) if self.cursor.is_text(tag))
        return bool((yield from self.cursor.sees(*tags)))

    def _read_header(self) -> Reader[str | None]:
        """None if no body follows, or a call's has been read."""
        cursor, start = self.cursor, self.cursor.position
        while (yield from cursor.more()):
            if tag := (yield from cursor.take_tag(_MESSAGE, _END)):
                return cursor.since(start) if tag == _MESSAGE else None
            if self.calls and (yield from cursor.take("to=")):
                if (yield from self.read_call()):
                    return None
            elif not (yield from cursor.some(_IN_HEADER)):
                cursor.skip(len(cursor.control) or 1)
        return None

    def _read_body(self, reasoning: bool) -> Reader[None]:
        cursor = self.cursor
        self.state, self.close_tag = "reasoning" if reasoning else "answer", _END
        self.begin_paragraph(reasoning)
        add = self.add_reasoning if reasoning else self.add_text
        while (yield from cursor.more()):
            if cursor.control in (_START, _CHANNEL, _END) or (yield from self._sees_tag()):
                break
            if not cursor.skip(len(cursor.control)):
                add((yield from cursor.some(_IN_BODY)) or cursor.skip(1))
        self.state = "answer"
