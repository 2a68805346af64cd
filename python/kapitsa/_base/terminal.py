"""Keeps text from a model or a file from commanding the terminal that shows it."""

import sys
import unicodedata
from typing import IO

_DIRECTION_MARKS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def visible(text: str, keep: str = "\n\t") -> str:
    """Spells out the characters that would command a terminal or reorder the text around them."""
    return "".join(
        ascii(char)[1:-1] if _is_command(char) and char not in keep else char for char in text
    )


def _is_command(char: str) -> bool:
    return (
        unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(char) in _DIRECTION_MARKS
    )


def harmless(text: str, stream: IO[str] | None) -> str:
    """A pipe or a file gets the text as it is."""
    return visible(text) if stream is not None and stream.isatty() else text


def say(text: str = "", end: str = "\n", file: IO[str] | None = None) -> None:
    """In place of `print`, which the linter forbids."""
    stream = file or sys.stdout
    print(harmless(text, stream), end=end, file=stream, flush=True)
