"""Calls whose opening the model has left out, so that no grammar could hold them.

They count if they are all of the answer, perhaps in a list, a code fence or the wrong tags, or if
a closing tag ends them and the answer. Beside other text they could be examples.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from kapitsa._chat.tools import ToolCall, as_json

_FENCE, _CLOSE = "```", "</tool_call>"
_WRONG_TAGS = ("<tools>", "<function_call>")
_LONGEST_START = 400
_OPENING = re.compile(rf"(`{{1,3}}\w*)?\s*({'|'.join(_WRONG_TAGS)})?\s*")
_SEPARATOR = re.compile(r"[\s,;]*")


class Candidate:
    """A line that may begin such calls, with all the text after it."""

    def __init__(self, names: Iterable[str], alone: bool) -> None:
        self._names, self._alone = names, alone
        self._pieces: list[str] = []
        self._likely = False
        self.closed = False  # by a control token

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> bool:
        """Whether it may still be calls."""
        self._pieces.append(text)
        if self._likely:
            return True
        start = "".join(_OPENING.sub("", self.text, count=1).split()).removeprefix("[")
        starts = ['{"type":"function"', *(f'{{"name":"{name}"' for name in self._names)]
        self._likely = start.startswith(tuple(starts))
        is_short = len(self.text) < _LONGEST_START
        return self._likely or (
            is_short and any(s.startswith(start) for s in (*starts, *_WRONG_TAGS))
        )

    def calls(self, is_text: Callable[[str], bool]) -> list[ToolCall]:
        """`is_text` says whether a tag counts in ordinary tokens."""
        text = self.text.strip()
        if not (self._alone or self.closed or (is_text(_CLOSE) and text.endswith(_CLOSE))):
            return []
        text = _OPENING.sub("", text, count=1)
        for closing in (_CLOSE, _FENCE, *(tag.replace("<", "</") for tag in _WRONG_TAGS)):
            text = text.removesuffix(closing).rstrip()
        decoder, at, values = json.JSONDecoder(strict=False, object_pairs_hook=_unique), 0, []
        try:
            while at < len(text):
                value, at = decoder.raw_decode(text, at)
                values += value if isinstance(value, list) else [value]
                at = _SEPARATOR.match(text, at).end()  # type: ignore[union-attr]
            as_json(values).encode()  # which fails for half of a surrogate pair
            return list(map(_call, values))
        except (ValueError, RecursionError):
            return []


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("a repeated key has two readings")
    return entries


def _call(value: Any) -> ToolCall:
    """Any other key could be an argument that would be lost."""
    match value:
        case {"function": dict(inner), **others} if others.keys() <= {"id", "type"}:
            return _call(inner)
        case {"name": str(name), "arguments": dict(arguments), **others} | {
            "name": str(name),
            "parameters": dict(arguments),
            **others,
        } if others.keys() <= {"id", "type"}:
            return ToolCall(name, arguments)
    raise ValueError("it is no call")
