"""The tags that mark a part of a reply."""

from typing import AnyStr, NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


def begun(tag: AnyStr, text: AnyStr) -> int:
    """How much of the text's end may be the start of this tag."""
    return max(size for size in range(len(tag)) if text.endswith(tag[:size]))
