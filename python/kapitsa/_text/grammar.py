"""Grammars, which llguidance turns into a mask for each token."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kapitsa._base.errors import KapitsaError, SchemaError
from kapitsa._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

_LONGEST_ERROR = 300


class Packed(Protocol):
    """What C++ calls. A mask has bit t % 8 of byte t // 8 set if token t may come next."""

    def mask(self) -> bytes | None: ...
    def advance(self, token: int) -> None: ...


class Grammar:
    """One reply's way through a grammar. At its end only an end token may come."""

    def __init__(self, matcher: "llguidance.LLMatcher") -> None:
        self._matcher = matcher
        self._check("the schema cannot be used")
        matcher.compute_bitmask()  # so that most faults show before the reply has begun
        self._check("the schema cannot be used")

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check("the schema cannot be followed")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check("the schema cannot be followed")

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def takes(self, tokens: list[int]) -> bool:
        """Whether the reply could go on with these and then end."""
        trial = self._matcher.deep_copy()
        return trial.try_consume_tokens(tokens) == len(tokens) and trial.is_accepting()

    def _check(self, failure: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            if cause.startswith("NoExtension"):
                cause = "no text can satisfy it"
            raise SchemaError(f"{failure}: {cause[:_LONGEST_ERROR]}")


class _Vocabulary:
    """What llguidance reads. It is told the bytes that the engine itself gives each token."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        spellings = tokenizer.spellings + [b""] * (max(end_tokens) + 1 - len(tokenizer.spellings))
        special = {token for token, text in enumerate(spellings) if not text} | set(end_tokens)
        self.tokens = [
            b"\xff<[%d]>" % token if token in special else text
            for token, text in enumerate(spellings)
        ]
        self.special_token_ids = sorted(special)
        self.eos_token_id = end_tokens[0]
        self.bos_token_id = None
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.spell_out(text)


class Grammars:
    """For one model. Its tokens are indexed when the first grammar needs them."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = list(end_tokens)
        self._lock = threading.Lock()
        self._index: Any = None

    def start(self, lark: str) -> Grammar:
        try:
            import llguidance
        except ImportError:
            raise KapitsaError("a schema needs llguidance: install kapitsa[grammar]") from None
        if not self._end_tokens:
            raise KapitsaError("a schema needs an end token, and the model names none")
        with self._lock:
            if self._index is None:
                words = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._end_tokens))
                self._index = llguidance.LLTokenizer(words, eos_token=self._end_tokens)
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        # Each optional property is about four items, wherever it might come next.
        limits = llguidance.LLParserLimits(max_items_in_row=10_000, step_max_items=200_000)
        return Grammar(llguidance.LLMatcher(self._index, grammar, log_level=0, limits=limits))
