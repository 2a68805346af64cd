"""A model's vocabulary as llguidance reads it."""

from collections.abc import Sequence
from typing import Protocol

from kapitsa._base.errors import KapitsaError
from kapitsa._chat.grammar.matcher import Grammars, Launcher, Vocabulary
from kapitsa._chat.prompt.tokenizer import Tokenizer


class Packed(Protocol):
    """What C++ calls. A mask has bit t % 8 of byte t // 8 set if token t may come next."""

    def mask(self) -> bytes | None: ...
    def advance(self, token: int) -> None: ...


def grammars_for(tokenizer: Tokenizer, end_tokens: Sequence[int]) -> Grammars:
    def vocabulary() -> Vocabulary:
        if not end_tokens:
            raise KapitsaError("a schema needs an end token, and the model names none")
        spellings = tokenizer.spellings + [b""] * (max(end_tokens) + 1 - len(tokenizer.spellings))
        for token in end_tokens:
            spellings[token] = b""
        return spellings, list(end_tokens)

    return Grammars(Launcher(vocabulary, tokenizer.spell_out))
