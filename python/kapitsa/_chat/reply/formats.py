"""How a model writes its reasoning and its tool calls, as its chat template shows."""

from collections.abc import Container
from dataclasses import dataclass

from kapitsa._chat.reply.forms.gemma import UnescapedCalls
from kapitsa._chat.reply.forms.harmony import ANALYSIS, HarmonyCalls
from kapitsa._chat.reply.forms.hermes import JsonCalls, XmlCalls
from kapitsa._chat.reply.forms.listed import ListedCalls
from kapitsa._chat.reply.forms.llama import BareCalls
from kapitsa._chat.reply.forms.named import NamedCalls
from kapitsa._chat.reply.tags import Tags
from kapitsa._chat.reply.tool_calls import CallFormat

# The first of each list that a template shows is the model's.
_REASONING = (
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
)
_ANSWER = Tags("<response>", "</response>")
SYSTEM_LISTED_CALLS = ListedCalls("<|/tool|>", "<|tool_call|>", "<|/tool_call|>")
_CALLS: tuple[CallFormat, ...] = (
    HarmonyCalls(),
    UnescapedCalls(),
    NamedCalls(),
    ListedCalls("[TOOL_CALLS]", "[TOOL_CALLS]"),
    SYSTEM_LISTED_CALLS,
    ListedCalls("<|tool_call|>", "<|tool_call|>"),
    XmlCalls(),
    JsonCalls(),
    BareCalls(),
)
GENERIC_CALLS = JsonCalls()  # for a template that shows none


def markers(vocabulary: Container[str]) -> set[str]:
    """The special tokens that keep their text in a reply. They do not depend on the template, which
    may be replaced. A format's markers count only beside its first, since <|end|> is common."""
    groups = (form.markers for form in _CALLS if form.markers and form.markers[0] in vocabulary)
    tags = (tag.removesuffix("thought") for tags in _REASONING for tag in tags)
    return {*tags, *(marker for group in groups for marker in group)}


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Tags | None = None
    calls: CallFormat = GENERIC_CALLS
    answer: Tags | None = None  # around an answer that follows reasoning

    @classmethod
    def of(cls, template: str) -> "ReplyFormat":
        calls = next((form for form in _CALLS if form.is_in(template)), GENERIC_CALLS)
        if isinstance(calls, HarmonyCalls):
            return cls(ANALYSIS, calls)
        reasoning = (tags for tags in _REASONING if any(tag in template for tag in tags))
        return cls(next(reasoning, None), calls, _ANSWER if "".join(_ANSWER) in template else None)

    @property
    def own_tags(self) -> set[str]:
        """Those that are tokens in an assistant's message, as they were when it wrote them."""
        return {*_REASONING[0], *_REASONING[1], *self.calls.own_tags}
