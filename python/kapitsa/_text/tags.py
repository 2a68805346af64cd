"""The tags that mark a reply's reasoning and its tool calls."""

from typing import AnyStr

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"


def begun(tag: AnyStr, text: AnyStr) -> int:
    """How much of the text's end may be the start of this tag."""
    return max(size for size in range(len(tag)) if text.endswith(tag[:size]))
