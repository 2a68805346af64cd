"""Reads one reply, token by token, into text, reasoning and tool calls.

A tag that the model has a control token for is that token, and its name in ordinary tokens is text.
The exception is a reply that starts with such a name, since its model spells its tags.
"""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from kapitsa._chat.grammar.lark import fits
from kapitsa._chat.grammar.matcher import Grammar, Matcher
from kapitsa._chat.reply import unopened
from kapitsa._chat.reply.form import Cursor, MalformedError, Reader, Tags
from kapitsa._chat.tools import Tool, ToolCall, as_json

if TYPE_CHECKING:
    from kapitsa._chat.prompt.tokenizer import Tokenizer
    from kapitsa._chat.reply.constraint import CallGrammar

# The first pair that a template shows is the model's.
REASONING_TAGS = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>", "<channel|>", "thought"),
)
STREAMED_FROM = 128  # characters of arguments; a shorter call comes whole, or not at all

_PLAIN = re.compile(r"[^<\[{`]*")  # every tag and every call starts with one of these
_LINE_BREAKS = re.compile(r"\n*")
_CALL_STARTS = ("\n", "{", "[", "<f", "call:")

# Where a prompt leaves the model: in plain text, at the start of its turn, inside reasoning that
# the template has opened, after an empty block that turns reasoning off, or inside an answer.
Start = Literal["text", "turn", "reasoning", "no reasoning", "answer"]


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallBegun:
    name: str


@dataclass(frozen=True)
class ArgumentsPiece:
    text: str  # of JSON


@dataclass(frozen=True)
class CallDropped:
    """The call that was begun is cut off, and must not be run."""


# A string is text. Each ToolCall or CallDropped comes after a CallBegun and its ArgumentsPieces,
# and nothing else comes between them. The last brace is held back until the call is whole.
Event = str | Reasoning | CallBegun | ArgumentsPiece | ToolCall | CallDropped


class ReplyParser:
    """The constraint asks it what may come next, so the two cannot disagree."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        token_bytes: Callable[[int], bytes],
        start: Start,
        calls: "CallGrammar | None" = None,  # if tools are offered
        answer: Grammar | None = None,  # if the request demands a call or JSON
        trim_space: bool = False,
    ) -> None:
        self.fresh = partial(type(self), tokenizer, token_bytes, start, calls, answer, trim_space)
        self._tokenizer, self._token_bytes, self._start = tokenizer, token_bytes, start
        self._format, self.calls, self._trim_space = tokenizer.reply_format, calls, trim_space
        self._controls = {} if start == "text" else tokenizer.controls(calls is not None)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.cursor = Cursor(set(self._controls.values()))

        self.tokens: list[int] = []
        self.state: Literal["start", "reasoning", "closed", "answer", "done"] = "answer"
        self.answer = answer.matcher() if answer else None
        self.matcher: Matcher | None = None  # that holds the next token
        self.close_tag = ""  # of the block of reasoning
        self.block_tokens = 0  # inside such blocks
        self.reasoning_tokens = 0  # up to the last that gave reasoning, the tags included
        self.considered: list[ToolCall] = []  # the calls with which unclosed reasoning now ends
        self.cut_short = False  # inside a call

        self._events: list[Event] = []
        self._last_output = 0  # the count of tokens at the last text or reasoning
        self._held: tuple[list[str], list[str]] = (
            [],
            [],
        )  # after the text, and after the reasoning
        self._has = [False, False]  # any text, and any reasoning
        self._unopened: unopened.Candidate | None = None
        self._in_fence = self._wrapped = False
        self._called = 0
        self._name, self._unsent, self._streaming = "", "", False  # of the call being read
        self._reader = self._read()
        next(self._reader)

    def feed(self, token: int) -> list[Event]:
        """The events that are now certain."""
        self.tokens.append(token)
        self.block_tokens += self.state == "reasoning"
        if self.matcher is not None:
            self.matcher.advance(token)
        if control := self._controls.get(token):
            self._decode(b"", final=True)
            self.cursor.feed(control, is_control=True)
        else:
            self._decode(self._token_bytes(token))
        return self._resume()

    def finish(self, last: bytes = b"", cut: bool = False) -> list[Event]:
        """`last` is the part of a token before a stop string. `cut` says that the model did not end
        the reply itself. It may wait for llguidance."""
        self._decode(last, final=True)
        self.cursor.ended, self.cursor.cut = True, cut
        return self._resume()

    def _decode(self, data: bytes, final: bool = False) -> None:
        if data and self._trim_space:
            data, self._trim_space = data.removeprefix(b" "), False
        self.cursor.feed(self._decoder.decode(data, final))

    def _resume(self) -> list[Event]:
        next(self._reader, None)
        events, self._events = self._events, []
        return events

    # The reply

    def _read(self) -> Reader[None]:
        try:
            if self.answer is not None:
                yield from self._read_demanded(self.answer)
            elif self._start == "text":
                yield from self._read_as_text()
            else:
                self.state = "answer" if self._start == "answer" else "start"
                yield from self.read_free()
        except _EndedError:
            self.state, self.matcher = "done", None
            while not self.cursor.ended:
                yield
        self._end_unopened(ended=not self.cursor.cut)
        if not self._wrapped:
            self._emit(False, "")

    def read_free(self) -> Reader[None]:
        cursor = self.cursor
        if self._start == "reasoning" and self._format.reasoning:
            yield from self._read_reasoning(self._format.reasoning)
            yield from self._skip_wrapper()
        elif self.state == "start":
            space = yield from self.skip_to_tag()
            if tags := (yield from self._take_reasoning_tag(*REASONING_TAGS)):
                yield from self._read_reasoning(tags)
                yield from self._skip_wrapper()
            else:
                self.add_text(space)
        self.state = "answer"
        while (yield from cursor.more()):
            if text := (yield from cursor.some(_PLAIN)):
                self.add_text(text)
            else:
                yield from self._read_tag_in_answer()

    def skip_to_tag(self) -> Reader[str]:
        """Returns the white space that it skipped."""
        cursor = self.cursor
        space = yield from cursor.spaces()
        if cursor.position == len(space) and not cursor.control:
            cursor.spelled = bool((yield from cursor.sees(*self._controls.values())))
        return space

    def _read_tag_in_answer(self) -> Reader[None]:
        cursor, wrapper, own = self.cursor, self._format.wrapper, self._format.reasoning
        starts_line, control = cursor.starts_line or not self._has[0], cursor.control
        # A further block: Gemma 4 writes them anywhere, and a spelled <think> is a quotation.
        is_block = own and (own.label or (control and starts_line))
        if own and is_block and (yield from self._take_reasoning_tag(own)):
            yield from self._read_reasoning(own)
            self.state = "answer"
        elif self.calls and (yield from self._read_opening(starts_line)):
            pass
        elif cursor.skip(len(control)):
            if self._unopened is not None and control in self._format.calls.markers[1:]:
                self._unopened.closed = True
        elif wrapper and self._wrapped and (yield from cursor.take_tag(wrapper.close)):
            self._held[0].append(wrapper.close)  # which is dropped unless more text follows
        else:
            text = (starts_line and (yield from cursor.take("```"))) or cursor.skip(1)
            self._in_fence ^= text == "```"
            if self.calls and starts_line and self._unopened is None:
                self._unopened = unopened.Candidate(self.calls.tools.allowed, not self._has[0])
            self.add_text(text)

    def _skip_wrapper(self) -> Reader[None]:
        if (wrapper := self._format.wrapper) is not None:
            space = yield from self.cursor.spaces()
            self._wrapped = bool((yield from self.cursor.take_tag(wrapper.open)))
            if self._wrapped:
                yield from self.cursor.run(_LINE_BREAKS)
            else:
                self.add_text(space)

    def _read_as_text(self) -> Reader[None]:
        while (yield from self.cursor.more()):
            self.add_text(self.cursor.skip(len(self.cursor.rest)))

    def _read_demanded(self, matcher: Matcher) -> Reader[None]:
        """The grammar fixes the place of each tag, so any other is part of a value."""
        cursor, form, tags = self.cursor, self._format.calls, self._format.reasoning
        if tags and self._start == "turn":
            self.state = "start"
            yield
            if self.tokens == self._tokenizer.spell_out((tags.open + tags.label).encode())[:1]:
                if (yield from cursor.take(tags.open + tags.label)):
                    yield from self._read_reasoning(tags)
                cursor.skip(len(cursor.rest) if cursor.ended else 0)
        elif tags and self._start == "reasoning":
            yield from self._read_reasoning(tags)
        if cursor.ended:
            return
        self.state = "answer"
        self._hold(matcher)
        if self.calls and (form.opening or self.calls.tools.required):
            is_token = (yield from cursor.more()) and bool(cursor.control)
            while (yield from cursor.take(form.opening)) or not (form.opening or self._called):
                yield from self._read_held("" if is_token else form.opening)
                yield from cursor.spaces()
        elif self.calls:  # a call and a JSON answer start alike
            self._unopened = unopened.Candidate(self.calls.tools.allowed, True)
        opening = form.answer_opening if self._start != "text" else ""
        if not self._called and (not opening or (yield from cursor.take(opening))):
            yield from self._read_as_text()

    # Reasoning

    def _take_reasoning_tag(self, *choices: Tags) -> Reader[Tags | None]:
        opened = yield from self.cursor.take_tag(*(tags.open for tags in choices))
        if tags := next((tags for tags in choices if tags.open == opened), None):
            yield from self.cursor.take(tags.label)
        return tags

    def _read_reasoning(self, tags: Tags) -> Reader[None]:
        """If a model ends its reply with calls and has forgotten to close the block, they are its
        answer. Calls inside a closed block were only considered."""
        cursor = self.cursor
        self.state, self.close_tag = "reasoning", tags.close
        self.begin_paragraph(reasoning=True)
        yield from cursor.spaces()
        while (yield from cursor.more()) and not (
            closed := (yield from cursor.take_tag(tags.close))
        ):
            if text := (yield from cursor.some(_PLAIN)):
                self.add_reasoning(text)
            elif self.calls and (yield from self._read_opening(cursor.starts_line)):
                pass
            elif not cursor.skip(len(cursor.control)):
                self.add_reasoning(cursor.skip(1))
        calls, self.considered, self.state = self.considered, [], "closed"
        if calls and not closed and not cursor.cut:
            self._deliver(calls)
        else:
            self.add_reasoning("".join(self._held[1]), again=True)
        yield from cursor.run(_LINE_BREAKS)

    # Text

    def begin_paragraph(self, reasoning: bool) -> None:
        self._held[reasoning][:] = ["\n\n"] if self._has[reasoning] else []

    def add_reasoning(self, text: str, again: bool = False) -> None:
        """`again` says that the text is what was held back."""
        if again:
            self._held[1].clear()
        if body := text.rstrip():
            self.considered = []
            self._emit(True, body)
        self._held[1].append(text[len(body) :])

    def add_text(self, text: str) -> None:
        """White space is held back where a call or a closing tag may follow it."""
        if self._unopened is not None:
            if not self._unopened.add(text):
                self._end_unopened(ended=False)
            return
        if body := text.rstrip() if self.calls or self._wrapped else text:
            self._emit(False, body)
        self._held[0].append(text[len(body) :])

    def _emit(self, reasoning: bool, text: str) -> None:
        if text := "".join(self._held[reasoning]) + text:
            self._events.append(Reasoning(text) if reasoning else text)
            self.reasoning_tokens += len(self.tokens) - self._last_output if reasoning else 0
            self._has[reasoning], self._last_output = True, len(self.tokens)
        self._held[reasoning].clear()

    def _end_unopened(self, ended: bool) -> None:
        candidate, self._unopened = self._unopened, None
        if candidate is not None and self.calls is not None:
            calls = candidate.calls(self.cursor.is_text) if ended else []
            tools = self.calls.tools.allowed
            if calls and all(c.name in tools and fits(tools[c.name], c.arguments) for c in calls):
                self._deliver(calls)
            else:
                self.add_text(candidate.text)

    # Calls

    def _read_opening(self, starts_line: bool) -> Reader[bool]:
        """Reads a call if one opens here. Says whether it has taken anything."""
        assert self.calls is not None
        cursor, form, thinking = self.cursor, self._format.calls, self.state == "reasoning"
        start, is_token = cursor.position, bool(cursor.control)
        if tag := (yield from cursor.take_tag(*form.openings)):
            is_sure = starts_line or (is_token and not thinking)
            if not (is_sure or (yield from cursor.sees(*_CALL_STARTS))):  # it is only mentioned
                (self.add_reasoning if thinking else self.add_text)(tag)
                return True
        else:
            bare = form.bare_openings(
                self.calls.tools.allowed, self._has[0] or bool(self._unopened)
            )
            may_open = starts_line and not (thinking or self._in_fence or is_token)
            if not (may_open and (yield from cursor.sees(*bare))):
                return False
        yield from self.read_call("" if is_token else tag)
        if thinking:
            self._held[1].append(cursor.since(start))
        else:  # the white space and the separators around a call are no text
            while (yield from cursor.spaces()) or (yield from cursor.take(";", "</tool_call>")):
                pass
        return True

    def read_call(self, spelled: str = "") -> Reader[bool]:
        """From after its opening. Says whether there was one."""
        assert self.calls is not None
        called = self._called
        if self.state != "reasoning":
            self._end_unopened(ended=True)
        if not self.cursor.ended:
            self._hold(self.calls.after_opening(self.cursor.spelled).matcher())
        yield from self._read_held(spelled)
        self.matcher = None
        return self._called > called

    def _hold(self, matcher: Matcher) -> None:
        """The latest token may reach into what the grammar holds. What it forbids of that is left
        out, since no mask has kept the model from it."""
        if data := self.cursor.rest.encode() + self._decoder.getstate()[0]:
            tokens = self._tokenizer.spell_out(data)
            allowed = tokens[: matcher.count_allowed(tokens)]
            for token in allowed:
                matcher.advance(token)
            if allowed != tokens:
                self._decoder.reset()
                kept = b"".join(self._tokenizer.spellings[token] for token in allowed)
                self.cursor.replace_rest(self._decoder.decode(kept))
        self.matcher = matcher

    def _read_held(self, spelled: str) -> Reader[None]:
        """`spelled` is an opening in ordinary tokens, which is text if the reply ends with it."""
        assert self.calls is not None
        thinking, start = self.state == "reasoning", self.cursor.position
        if spelled and not thinking and not (yield from self.cursor.more()):
            return self.add_text(spelled)
        try:
            yield from self._format.calls.read(self)
        except MalformedError:
            if thinking:
                self.add_reasoning(spelled + self.cursor.since(start))
            self._events += [CallDropped()] if self._streaming else []
            self.cut_short = True
            raise _EndedError from None
        if self._called and not self.calls.parallel:
            raise _EndedError
        return None

    def begin_call(self, name: object) -> Tool:
        if self.calls is None or not isinstance(name, str) or name not in self.calls.tools.allowed:
            raise MalformedError
        self._name, self._unsent, self._streaming = name, "", False
        return self.calls.tools.allowed[name]

    def write_arguments(self, piece: str) -> None:
        if self.state != "reasoning":
            self._unsent += piece
            if self._streaming or len(self._unsent) > STREAMED_FROM:
                self._send(self._unsent[:-1])

    def end_call(self, arguments: dict[str, Any]) -> None:
        call = ToolCall(self._name, arguments)
        if self.state == "reasoning":
            self.considered.append(call)
        else:
            self._send(self._unsent)
            self._events.append(call)
            self._called, self._streaming = self._called + 1, False
            self._held[0].clear()

    def _send(self, piece: str) -> None:
        self._events += [] if self._streaming else [CallBegun(self._name)]
        self._events += [ArgumentsPiece(piece)] if piece else []
        self._unsent, self._streaming = self._unsent[len(piece) :], True

    def _deliver(self, calls: list[ToolCall]) -> None:
        assert self.calls is not None
        for call in calls if self.calls.parallel else calls[: 1 - self._called]:
            self.begin_call(call.name)
            self.write_arguments(as_json(call.arguments))
            self.end_call(call.arguments)


class _EndedError(Exception):
    """Only an end token may follow."""
