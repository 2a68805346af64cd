"""Tells the special tokens that a template writes from their names in the text that it was given.

Before the template runs, a mark is put in front of each name in the caller's text. The mark is a
secret number, so the text cannot forge or remove it, and it survives filters such as `tojson`.
Afterwards the marks are taken out, and only names that had none become special tokens.
"""

import itertools
import json
import re
import secrets
from collections.abc import Container, Iterable, Mapping
from copy import copy
from functools import cached_property
from typing import Any

import tokenizers

from kapitsa._chat.prompt.template_process import Marking, seal


def _longest_of(words: Iterable[str]) -> str:
    """A pattern in the shape of a trie, whose time does not grow with the number of words."""
    words = sorted(words)
    branches = "|".join(
        re.escape(first) + _longest_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, words), lambda word: word[0])
    )
    return branches and f"(?:{branches}){'?' if '' in words else ''}"


def _new_mark() -> str:
    return str(10**24 + secrets.randbelow(10**24))


class SpecialTokens:
    def __init__(
        self, tokenizer: tokenizers.Tokenizer, tags: Container[str], own_tags: set[str]
    ) -> None:
        """`tags` count as special tokens, even if the tokenizer does not mark them so."""
        self._tokenizer, self._own_tags = tokenizer, own_tags
        added = tokenizer.get_added_tokens_decoder().items()
        self._entries = {t: e for t, e in added if e.content and (e.special or e.content in tags)}
        self.marked = {e.content: token for token, e in self._entries.items() if e.special}
        self.ids = {entry.content: token for token, entry in self._entries.items()}
        self.mark = _new_mark()
        self.alias_pattern = rf"<{self.mark[::-1]}:\d+>"

    @cached_property
    def _names(self) -> re.Pattern[str]:
        return re.compile(_longest_of(self.ids) or "(?!)")

    @cached_property
    def _name_starts(self) -> re.Pattern[str]:
        return re.compile(f"(?={self._names.pattern})")

    @cached_property
    def _foreign_starts(self) -> re.Pattern[str]:
        return re.compile(f"(?={_longest_of(self.ids.keys() - self._own_tags) or '(?!)'})")

    @cached_property
    def _beginnings(self) -> set[str]:
        return {name[:size] for name in self.ids for size in range(1, len(name))}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.ids), default=0)

    def escape(self, value: Any, own_tags: bool = False) -> Any:
        """Marks the names in every string. A model's own tags, such as the one that opens its
        reasoning, are left alone in its own messages, since its replies held them as text."""
        return self._escape(value, own_tags, message=isinstance(value, list))

    def _escape(self, value: Any, own_tags: bool, message: bool = False) -> Any:
        if isinstance(value, str):
            return self._escape_text(value, own_tags)
        if isinstance(value, Mapping):
            own = own_tags or (message and value.get("role") == "assistant")
            return {self._escape(key, own): self._escape(item, own) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item, own_tags, message) for item in value]
        return value

    def _escape_text(self, text: str, own_tags: bool) -> str:
        if self._names.search(text):
            text = (self._foreign_starts if own_tags else self._name_starts).sub(self.mark, text)
        return seal(text, self.marking)

    @property
    def marking(self) -> Marking:
        return self.mark, self._beginnings, self._longest

    def stand_ins(self) -> tuple["SpecialTokens", "SpecialTokens"]:
        """Two copies for one rendering, whose new marks differ in every digit. A template that is
        shown only these cannot give away the lasting mark."""
        _ = self._name_starts, self._foreign_starts, self.marking  # so that copies share them
        first, second = copy(self), copy(self)
        first.mark = _new_mark()
        second.mark = "".join(str((int(digit) + 1) % 10) for digit in first.mark)
        return first, second

    def resolve(self, escaped: str) -> tuple[str, bool]:
        """The text to encode, and whether it needs `encode_plain`."""
        text = escaped.replace(self.mark, "")
        if self.mark not in escaped or self._names.findall(text) == self._real.findall(escaped):
            return text, False
        aliased = self._real.sub(lambda found: self._alias(self.ids[found[0]]), escaped)
        return aliased.replace(self.mark, ""), True

    @cached_property
    def _real(self) -> re.Pattern[str]:
        return re.compile(f"(?<!{self.mark}){self._names.pattern}")

    def _alias(self, token: int) -> str:
        return f"<{self.mark[::-1]}:{token}>"

    @cached_property
    def _plain_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy that reads every name as text, and has an alias for each special token. Cutting
        the text at the special tokens would not do: tokenizers treat the start of a text apart."""
        definition = json.loads(self._tokenizer.to_str())
        for entry in definition["added_tokens"]:
            entry["special"] |= entry["id"] in self._entries
        plain = tokenizers.Tokenizer.from_str(json.dumps(definition))
        plain.encode_special_tokens = True
        plain.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(token), lstrip=e.lstrip, rstrip=e.rstrip, normalized=e.normalized
                )
                for token, e in self._entries.items()
            ]
        )
        return plain

    def encode_plain(self, text: str) -> list[int]:
        tokenizer = self._plain_tokenizer
        real = {tokenizer.token_to_id(self._alias(token)): token for token in self._entries}
        encoding = tokenizer.encode_batch([text], add_special_tokens=False)[0]
        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            name = self._entries[token].content if token in self._entries else ""
            if len(name) > 1 and name in text[start:end]:  # the vocabulary has it as a word, too
                ids += [piece.id for char in name for piece in tokenizer.model.tokenize(char)]
            else:
                ids.append(real.get(token, token))
        return ids
