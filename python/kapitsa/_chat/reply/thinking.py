"""Lets a model reason freely before a constraint takes over, and limits how long it may.

The reasoning ends here at the very byte at which ReasoningSplitter ends it.
"""

import codecs
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from kapitsa._chat.grammar.matcher import Grammar
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.reply.grammar import Packed
from kapitsa._chat.reply.reasoning import ReasoningStart, splitter_for
from kapitsa._chat.reply.tags import Tags, begun

_MOST_BLANK_LINES = 2  # between the closing tag and the answer
_CALL_ENDS = (">", "}", "]")


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


def _packed(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def _with(mask: bytes | None, bits: int) -> bytes | None:
    return None if mask is None else _packed(int.from_bytes(mask, "little") | bits)


class Thinking:
    """What one model's tokens mean for its reasoning."""

    def __init__(self, tokenizer: Tokenizer, tags: Tags, end_tokens: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.open, self.close = tags.open, tags.close.encode()
        self.end_tokens = end_tokens

    def before(
        self, answer: Grammar | None, start: ReasoningStart, limit: int | None
    ) -> Packed | None:
        """A constraint for the whole reply."""
        if start.closed or (answer is None and limit is None):
            return answer.matcher() if answer else None
        return _Reply(self, answer, start, limit)

    @cached_property
    def opening(self) -> list[int]:
        return self.tokenizer.spell_out(self.open.encode())

    @cached_property
    def closing(self) -> list[int]:
        return self.tokenizer.spell_out(self.close)

    @cached_property
    def line_breaks(self) -> dict[int, int]:
        """The tokens that are nothing else, and their lengths."""
        spellings = enumerate(self.tokenizer.spellings)
        return {token: len(text) for token, text in spellings if text and not text.strip(b"\n")}

    @cached_property
    def masks(self) -> list[bytes]:
        """For reasoning, by how much of the closing tag it ends with. A token may neither end the
        reply without an answer, nor carry the start of one past the constraint. Nor may it be one
        without text, such as the start of a turn, after which a model never closes the block."""
        spellings = self.tokenizer.spellings
        closers = [(token, text) for token, text in enumerate(spellings) if self.close[-1] in text]
        silent = [token for token, text in enumerate(spellings) if not text]
        usual = ((1 << len(spellings)) - 1) & ~_bits([*self.end_tokens, *silent])

        def overshooting(start: bytes) -> int:
            return _bits(
                t for t, text in closers if (start + text).partition(self.close)[2].strip(b"\n")
            )

        return [
            _packed(usual & ~overshooting(self.close[:size])) for size in range(len(self.close))
        ]


class _Unclosed:
    """A model may end its turn with calls and forget to close its reasoning. They are then its
    answer, so it may end there if the grammar takes them."""

    def __init__(self, thinking: Thinking, answer: Grammar, start: ReasoningStart) -> None:
        assert start.tools is not None
        self._thinking, self._answer, self._start = thinking, answer.matcher(), start
        self._opening = start.tools[0].opening
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""
        self._has_call = False

    def advance(self, token: int) -> None:
        searched = max(0, len(self._text) - len(self._opening))
        self._text += self._decoder.decode(self._thinking.tokenizer.spellings[token])
        self._has_call = self._has_call or self._text.find(self._opening, searched) >= 0

    def may_end(self) -> bool:
        if not (self._has_call and self._text.rstrip().endswith(_CALL_ENDS)):  # which is quick
            return False
        calls = splitter_for(self._start).feed(self._text, final=True)[1].rstrip()
        return bool(calls) and self._answer.ends_with(
            self._thinking.tokenizer.spell_out(calls.encode())
        )


class _Reply:
    def __init__(
        self, thinking: Thinking, answer: Grammar | None, start: ReasoningStart, limit: int | None
    ) -> None:
        self._thinking = thinking
        self._answer = answer.matcher() if answer else None
        self._state: Literal["start", "reasoning", "closed", "answer"]
        self._state = "reasoning" if start.opened else "start"
        self._unclosed = _Unclosed(thinking, answer, start) if answer and start.tools else None
        self._tokens_left = limit
        self._forced: list[int] = []
        self._begun = 0  # bytes of the closing tag
        self._blank_lines = 0
        self._start = ""  # of the reply, while that may still become the opening tag
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # These take a while the first time, which should not fall into a shared round.
        self._masks, self._line_breaks = thinking.masks, thinking.line_breaks

    def mask(self) -> bytes | None:
        if self._forced:
            return _packed(1 << self._forced[0])
        if self._state == "reasoning":
            if self._unclosed is not None and self._unclosed.may_end():
                return _with(self._masks[self._begun], _bits(self._thinking.end_tokens))
            return None if self._answer is None else self._masks[self._begun]
        mask = None if self._answer is None else self._answer.mask()
        if self._state == "start" and not self._start:
            return _with(mask, _bits(self._thinking.opening[:1]))
        if self._state == "closed":
            left = _MOST_BLANK_LINES - self._blank_lines
            return _with(mask, _bits(t for t, size in self._line_breaks.items() if size <= left))
        return mask

    def advance(self, token: int) -> None:
        opening = self._thinking.opening
        if self._unclosed is not None and self._state in ("start", "reasoning"):
            self._unclosed.advance(token)
        if self._state == "reasoning":
            self._reason(self._thinking.tokenizer.spellings[token])
        elif self._state == "start" and self._answer and not self._start and [token] == opening[:1]:
            self._state, self._forced = "reasoning", opening[1:]
        elif self._state == "start":
            self._begin(token)
        elif self._state == "closed" and token in self._line_breaks:
            self._blank_lines += self._line_breaks[token]
        else:
            self._state = "answer"
            if self._answer is not None:
                self._answer.advance(token)

    def _begin(self, token: int) -> None:
        """The opening tag may follow white space, and may come in any pieces."""
        if self._answer is not None:
            self._answer.advance(token)
        text = self._decoder.decode(self._thinking.tokenizer.spellings[token])
        self._start, tag = (self._start + text).lstrip(), self._thinking.open
        if self._start.startswith(tag):
            self._state = "reasoning"
            if rest := self._start.removeprefix(tag):
                self._reason(rest.encode())
        elif not tag.startswith(self._start):
            self._state = "answer"

    def _reason(self, spelling: bytes) -> None:
        del self._forced[:1]
        text = self._thinking.close[: self._begun] + spelling
        if self._thinking.close in text:
            self._state, self._forced = "closed", []
            return
        self._begun = begun(self._thinking.close, text)
        if self._tokens_left is not None and not self._forced:
            self._tokens_left -= 1
            if self._tokens_left <= 0:
                self._forced = list(self._thinking.closing)
