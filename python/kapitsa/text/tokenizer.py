"""From prompts to token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import tokenizers

from kapitsa._errors import KapitsaError, one_line
from kapitsa.text.chat import ChatTemplate


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    is_chat: bool = False
    reasoning_prompt: str | None = None  # the conversation, if the model may reason after it


class Tokenizer:
    """A model may lack a tokenizer or a template. It then fails only where one is needed."""

    def __init__(
        self, definition: str | None, chat_template: str | None, special_tokens: Mapping[str, str]
    ) -> None:
        self._loaded = None if definition is None else tokenizers.Tokenizer.from_str(definition)
        self.template = ChatTemplate(chat_template, special_tokens) if chat_template else None
        added = {} if self._loaded is None else self._loaded.get_added_tokens_decoder()
        self._special = {entry.content: token for token, entry in added.items() if entry.special}

    def _needed_for(self, purpose: str) -> tokenizers.Tokenizer:
        if self._loaded is None:
            raise KapitsaError(f"the model came without a tokenizer.json, which {purpose} need")
        return self._loaded

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self._needed_for("text prompts")
        try:
            return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # it raises nothing more specific
            raise KapitsaError(f"cannot tokenize the prompt: {one_line(error)}") from None

    def encode(self, text: str) -> list[int]:
        """With a start token, if the model uses one. Empty text has no tokens at all."""
        return self._ids(text, add_special_tokens=True) if text else []

    def encode_chat(self, messages: Sequence[object], options: Mapping[str, object]) -> Encoded:
        if self.template is None:
            raise KapitsaError("the model has no chat template: give it a string or token ids")
        text = self.template.render(messages, options)
        ids = self._ids(text, add_special_tokens=False)
        return Encoded(ids, True, text if self.template.has_reasoning else None)

    def turn_boundaries(self, ids: Sequence[int]) -> list[int]:
        """Where later prompts are likely to part from this one: after a system prompt, and before
        each of the last turns, which may be edited or rendered anew."""
        starts = [at for at, token in enumerate(ids) if token == self._turn_token]
        return sorted({*starts[1:2], *starts[-3:]})

    @cached_property
    def _turn_token(self) -> int | None:
        """The special token that opens a turn, as the assistant's opening shows."""
        if self.template is None or self._loaded is None:
            return None
        messages = [{"role": "user", "content": "."}]
        try:
            closed = self.template.render(messages, {"add_generation_prompt": False})
            opening = self.template.render(messages, {}).removeprefix(closed)
        except KapitsaError:
            return None
        added = self._loaded.get_added_tokens_decoder()
        return next((token for token in self._ids(opening, False) if token in added), None)

    def special_ids(self, stops: Sequence[str]) -> list[int]:
        """The ids of those stop strings that are special tokens."""
        if stops:
            self._needed_for("stop strings")
        return [self._special[text] for text in stops if text in self._special]

    def name_of(self, token: int) -> str:
        """A token as a person can read it."""
        text = self._loaded.decode([token], skip_special_tokens=False) if self._loaded else ""
        return repr(text) if text else f"#{token}"
