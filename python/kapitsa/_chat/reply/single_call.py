"""Ends a reply with its first tool call."""

import codecs
from collections.abc import Sequence

from kapitsa._chat.reply.grammar import Packed
from kapitsa._chat.reply.reasoning import ReasoningStart, splitter_for
from kapitsa._chat.reply.tool_calls import ToolCall, ToolCallParser


class EndAfterCall:
    """A constraint that reads the reply as its receiver will, and then allows only an end token.
    So the reply's length does not depend on how soon the receiver notices."""

    def __init__(
        self,
        inner: Packed | None,
        parser: ToolCallParser,
        reasoning: ReasoningStart | None,
        spellings: Sequence[bytes],
        end_token: int,
    ) -> None:
        self._inner = inner
        self._parser = parser
        self._splitter = splitter_for(reasoning)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._spellings = spellings
        self._end = (1 << end_token).to_bytes(end_token // 8 + 1, "little")
        self._called = False

    def mask(self) -> bytes | None:
        if self._called:
            return self._end
        return None if self._inner is None else self._inner.mask()

    def advance(self, token: int) -> None:
        if self._called:
            return
        if self._inner is not None:
            self._inner.advance(token)
        _, text = self._splitter.feed(self._decoder.decode(self._spellings[token]))
        self._called = any(isinstance(item, ToolCall) for item in self._parser.feed(text))
