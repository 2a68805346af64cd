"""Fill-in-the-middle prompts, for the models that have tokens for them."""

import re
from dataclasses import dataclass

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.tokenizer import Encoded, Tokenizer


@dataclass(frozen=True)
class _Form:
    marks: tuple[str, ...]  # before the first text, between the two, and after the second
    suffix_first: bool = False


_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_FORMS = (
    _Form(("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")),
    _Form(("<fim_prefix>", "<fim_suffix>", "<fim_middle>")),
    _Form(tuple(f"<{_BAR}fim{_SPACE}{name}{_BAR}>" for name in ("begin", "hole", "end"))),
    _Form(("[SUFFIX]", "[PREFIX]"), suffix_first=True),
)
# A chat model's own end token is not the one that it learned to end a middle with.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>")
_ENDS_OF_FILES = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Infill:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._ids = tokenizer.added_tokens()
        form = next((form for form in _FORMS if self._ids.keys() >= set(form.marks)), None)
        if form is None:
            raise KapitsaError(
                "a suffix needs a model with fill-in-the-middle tokens, and this one has none"
            )
        self._form = form
        self._names = [name for name in (*form.marks, *_ENDS, *_ENDS_OF_FILES) if name in self._ids]

    def encode(self, prefix: object, suffix: str) -> Encoded:
        texts = [checks.text("the prompt", prefix), checks.text("suffix", suffix)]
        first, second = reversed(texts) if self._form.suffix_first else texts
        opening, between, *closing = self._form.marks
        ids = [*self._tokenizer.encode(opening), *self._as_text(first), self._ids[between]]
        ids += [*self._as_text(second), *(self._ids[name] for name in closing)]
        return Encoded(ids, end_tokens=[self._ids[name] for name in self._names])

    def _as_text(self, text: str) -> list[int]:
        """Publishers do not always call these tokens special, so the text is cut inside them."""
        inside = "|".join(f"(?<={re.escape(n[0])})(?={re.escape(n[1:])})" for n in self._names)
        ids: list[int] = []
        for piece in re.split(inside, text, maxsplit=self._context):
            ids += self._tokenizer.encode_reply(piece, self._context, plain=True)
            if len(ids) >= self._context:
                break
        return ids
