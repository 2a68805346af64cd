"""How a model writes its reasoning and its tool calls, as its chat template shows."""

from collections.abc import Container
from dataclasses import dataclass

from kapitsa._chat.reply.form import CallForm, Tags
from kapitsa._chat.reply.forms.gemma import Gemma
from kapitsa._chat.reply.forms.harmony import ANALYSIS, Harmony, HarmonyParser
from kapitsa._chat.reply.forms.hermes import Hermes
from kapitsa._chat.reply.forms.listed import Listed
from kapitsa._chat.reply.forms.llama import Llama
from kapitsa._chat.reply.forms.mistral import Mistral
from kapitsa._chat.reply.forms.pythonic import Pythonic
from kapitsa._chat.reply.forms.qwen_xml import QwenXml
from kapitsa._chat.reply.parser import REASONING_TAGS, ReplyParser

GENERIC_FORM = Hermes()  # for a template that shows none
PHI_FORM = Listed("<|/tool|>", "<|tool_call|>", "<|/tool_call|>")
# The first that a template shows is the model's.
_FORMS: tuple[CallForm, ...] = (
    Harmony(),
    Gemma(),
    Mistral(),
    Listed("[TOOL_CALLS]", "[TOOL_CALLS]"),
    PHI_FORM,
    Listed("<|tool_call|>", "<|tool_call|>"),
    QwenXml(),
    Pythonic(),
    Hermes(),
    Llama(),
)
_WRAPPER = Tags("<response>", "</response>")
THINKING_MARKERS = {tag for tags in REASONING_TAGS for tag in tags[:2]}


def markers(vocabulary: Container[str]) -> set[str]:
    """The special tokens that keep their text in a native file. They do not depend on the template,
    which may be replaced. A form's markers count only beside its first, since <|end|> is common."""
    groups = (form.markers for form in _FORMS if form.markers and form.markers[0] in vocabulary)
    return THINKING_MARKERS | {marker for group in groups for marker in group}


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Tags | None = None  # if the template names any
    calls: CallForm = GENERIC_FORM
    wrapper: Tags | None = None  # around an answer that follows reasoning
    parser: type[ReplyParser] = ReplyParser

    @classmethod
    def of(cls, template: str) -> "ReplyFormat":
        calls = next((form for form in _FORMS if form.is_in(template)), GENERIC_FORM)
        if isinstance(calls, Harmony):
            return cls(ANALYSIS, calls, parser=HarmonyParser)
        named = (t for t in REASONING_TAGS if t.open + t.label in template or t.close in template)
        return cls(next(named, None), calls, _WRAPPER if "".join(_WRAPPER) in template else None)

    @property
    def own_tags(self) -> set[str]:
        """Those that are tokens in an assistant's message, as they were when it wrote them."""
        return {*REASONING_TAGS[0][:2], *REASONING_TAGS[1][:2], *self.calls.own_tags}
