"""What holds for a family's text, whatever one of its files says or leaves out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from kapitsa._chat.reply.formats import ReplyFormat

_CHATML = ("<|im_start|>", "<|im_sep|>", "<|im_end|>", "<|endoftext|>")  # tuned into any family
_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
# DeepSeek-R1's distilled models have other families' layers, and this in their template.
_R1_TURN, _R1_SAMPLING = "<\uff5cAssistant\uff5c>", {"temperature": 0.6, "top_p": 0.95}


@dataclass(frozen=True)
class Conventions:
    end_tokens: tuple[str, ...] = ()  # end a reply even if no config names them
    control_tokens: tuple[str, ...] = ()  # besides those
    start_token: str | None = None  # goes before every text
    sampling: Mapping[str, float] = field(default_factory=dict)  # published for reasoning

    @property
    def all_control_tokens(self) -> set[str]:
        start = [self.start_token] if self.start_token else []
        return {*_CHATML, *self.end_tokens, *self.control_tokens, *start}

    def with_sampling(self, stated: dict[str, Any], template: str | None) -> dict[str, Any]:
        """The default options, given those that the files state. Greedy reasoning tends to repeat
        itself without end, so it has a temperature even if they state only filters."""
        if "temperature" in stated or not template or not ReplyFormat.of(template).reasoning:
            return stated
        published = _R1_SAMPLING if _R1_TURN in template else self.sampling
        if stated.keys() & _SAMPLING:
            published = {key: value for key, value in published.items() if key == "temperature"}
        return {**published, **stated}


def mark_special(tokenizer: Tokenizer, names: Iterable[str]) -> None:
    """Those that its vocabulary has. Each keeps its id, and the white space that it takes."""
    added = {entry.content: entry for entry in tokenizer.get_added_tokens_decoder().values()}
    for name in sorted(names):
        entry = added.get(name, AddedToken(name))
        if tokenizer.token_to_id(name) is not None and not entry.special:
            tokenizer.add_special_tokens(
                [AddedToken(name, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False)]
            )


def start_with(tokenizer: Tokenizer, name: str | None) -> None:
    """Makes it put this token before a text, if it has the token and does not do so yet."""
    token = tokenizer.token_to_id(name) if name else None
    if token is not None and tokenizer.encode("").ids[:1] != [token]:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="start $A", special_tokens=[{"id": "start", "ids": [token], "tokens": [name]}]
        )
