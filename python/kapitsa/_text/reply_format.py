"""How a model writes its reasoning and its tool calls, as its chat template shows."""

from dataclasses import dataclass

from kapitsa._text.tagged_calls import JsonCalls, XmlCalls
from kapitsa._text.tags import Tags
from kapitsa._text.tool_calls import CallFormat

# The first of each list that a template shows is the model's.
_REASONING = (Tags("<think>", "</think>"),)
_CALLS: tuple[CallFormat, ...] = (XmlCalls(), JsonCalls())

# These keep their text in a reply, even where they are special tokens.
MARKERS = frozenset(tag for tags in (*_REASONING, *(c.tags for c in _CALLS)) for tag in tags)


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Tags | None = None
    calls: CallFormat | None = None

    @classmethod
    def of(cls, template: str) -> "ReplyFormat":
        reasoning = (tags for tags in _REASONING if any(tag in template for tag in tags))
        calls = (form for form in _CALLS if form.is_in(template))
        return cls(next(reasoning, None), next(calls, None))
