"""Reads a text that is still arriving.

A reader is a generator, which yields when it needs more text. So it is written like any recursive
descent parser, and its result does not depend on how the text was cut into pieces.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]

_SPACES = re.compile(r"\s*")
_NO_TAG = re.compile(r"[^<]*")


class MalformedError(Exception):
    """The text is not what its reader was looking for."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended  # no more text will come
        self.cut = False  # and the model did not end it itself

    @property
    def starts_line(self) -> bool:
        return self.at == 0 or self.text[self.at - 1] == "\n"

    def more(self) -> Reader[bool]:
        """Whether a character follows."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at < len(self.text)

    def finished(self) -> Reader[bool]:
        """Whether the model has chosen to stop here."""
        return not (yield from self.more()) and not self.cut

    def sees(self, *words: str) -> Reader[str]:
        """The first of these that follows, or an empty string."""
        for word in words:
            while (next_ := self.text[self.at : self.at + len(word)]) != word:
                if self.ended or not word.startswith(next_):
                    break
                yield
            else:
                return word
        return ""

    def take(self, *words: str) -> Reader[str]:
        word = yield from self.sees(*words)
        self.at += len(word)
        return word

    def need(self, *words: str) -> Reader[str]:
        if not (word := (yield from self.take(*words))):
            raise MalformedError
        return word

    def some(self, characters: re.Pattern[str]) -> Reader[str]:
        """Takes as much of a run as has come. The pattern is a class with a star."""
        yield from self.more()
        found = characters.match(self.text, self.at)
        assert found is not None
        self.at = found.end()
        return found[0]

    def run(self, characters: re.Pattern[str]) -> Reader[str]:
        """Takes all of a run."""
        start = self.at
        while (yield from self.some(characters)):
            pass
        return self.text[start : self.at]

    def spaces(self) -> Reader[str]:
        return self.run(_SPACES)

    def take_after_spaces(self, *words: str) -> Reader[str]:
        yield from self.spaces()
        return (yield from self.take(*words))

    def pass_block(self, start: int, opening: str, closing: str) -> Reader[None]:
        """Goes at least past the tag that closes the block whose content begins at `start`. Blocks
        nest. If the model has finished and left only this one open, the cursor stays."""
        reached, self.at, depth = self.at, start, 1
        while depth and (yield from self.more()):
            if not (yield from self.some(_NO_TAG)):
                tag = yield from self.need(opening, closing, "<")
                depth += (tag == opening) - (tag == closing)
        self.at = reached if depth == 1 and not self.cut else max(self.at, reached)

    def wait_for_end(self) -> Reader[None]:
        while not self.ended:
            yield


def read_whole(reader: Reader[T]) -> T:
    """For a cursor whose text has ended, so that the reader never waits."""
    try:
        next(reader)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a reader waited for a text that had ended")
