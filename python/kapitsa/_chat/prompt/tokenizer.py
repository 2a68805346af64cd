"""From prompts to token ids."""

import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import tokenizers

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, PromptTooLongError, one_line
from kapitsa._chat.prompt.template import ChatTemplate
from kapitsa._chat.prompt.token_bytes import token_bytes
from kapitsa._chat.reply.formats import THINKING_MARKERS, ReplyFormat, markers
from kapitsa._chat.reply.forms.harmony import ASSISTANT
from kapitsa._chat.reply.parser import Start
from kapitsa._chat.tools import Tool

_LONG_TEXT = 1 << 15
_COUNTED_EXACTLY = 1 << 18  # characters; agents shorten their history by the count in the error
_TOKENS_PER_CUT = 32  # more than cutting a text in two can add to its count


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    start: Start = "text"
    lasting_turns: int | None = None  # those that a further question would leave as they are
    end_tokens: Sequence[int] = ()  # beyond the model's own
    # By drafter: the same prompt for one that has another vocabulary.
    draft_prompts: Mapping[int, list[int]] = field(default_factory=dict)


class Tokenizer:
    """A model may lack a tokenizer or a template. It then fails only where one is needed."""

    def __init__(
        self,
        definition: str | None,
        chat_template: str | None,
        special_tokens: Mapping[str, str],
        stored_spellings: Callable[[], Sequence[bytes]] = tuple,
    ) -> None:
        # The template first, since its process starts while the definition is parsed.
        self.template = ChatTemplate(chat_template, special_tokens) if chat_template else None
        self._loaded = None if definition is None else tokenizers.Tokenizer.from_str(definition)
        self.reply_format = self.template.reply_format if self.template else ReplyFormat()
        self._stored_spellings = stored_spellings
        self._controls: dict[bool, dict[int, str]] = {}

    def _needed_for(self, purpose: str) -> tokenizers.Tokenizer:
        if self._loaded is None:
            raise KapitsaError(f"the model came without a tokenizer.json, which {purpose} need")
        return self._loaded

    @cached_property
    def _special(self) -> "SpecialTokens":
        tags = markers(self.added_tokens()) | (self.template.tags if self.template else set())
        return SpecialTokens(self._needed_for("text prompts"), tags, self.reply_format.own_tags)

    def _ids(self, text: str, add_special_tokens: bool = False, plain: bool = False) -> list[int]:
        tokenizer = self._needed_for("text prompts")
        try:
            if plain:
                return self._special.encode_plain(text)
            if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
                return list(tokenizer.encode_batch_fast([text], False, add_special_tokens)[0].ids)
            return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # it raises nothing more specific
            raise KapitsaError(f"cannot tokenize the prompt: {one_line(error)}") from None

    def _counts(self, text: str, plain: bool) -> Iterator[int]:
        """The tokens in each slice of a text, which takes little time and memory for each."""
        added = self._needed_for("text prompts").get_added_tokens_decoder().values()
        if names := [re.escape(entry.content) for entry in added if entry.lstrip or entry.rstrip]:
            swallowing = "|".join([*names, self._special.alias_pattern])  # white space beside them
            text = "".join(piece.strip() for piece in re.split(f"({swallowing})", text))
        for at in range(0, len(text), _LONG_TEXT):
            piece = text[at : at + _LONG_TEXT + 1]  # one more, which makes it a long text
            yield len(self._ids(piece, plain=plain))

    def _refuse_beyond(self, context: int | None, text: str, plain: bool = False) -> None:
        """Tokenizing takes hundreds of bytes for a character. So a text that is certainly too long
        is refused as soon as that is known."""
        if context is None or len(text) <= max(context, _COUNTED_EXACTLY):
            return
        counts, total = self._counts(text, plain), 0
        for slices, count in enumerate(counts, 1):
            if (least := (total := total + count) - slices * _TOKENS_PER_CUT) >= context:
                raise PromptTooLongError(least, context, itertools.chain([total], counts))

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """With a start token, if the model uses one. Empty text has no tokens at all."""
        self._refuse_beyond(context, text)
        return self._ids(text, add_special_tokens=True) if text else []

    def encode_reply(self, text: str, context: int, plain: bool = False) -> list[int]:
        """As the model would write it: without a start token. If it is `plain`, the names of
        special tokens stay text."""
        self._refuse_beyond(context, text, plain)
        return self._ids(text, plain=plain)

    def added_tokens(self) -> dict[str, int]:
        """By name, special or not."""
        added = self._needed_for("text prompts").get_added_tokens_decoder()
        return {entry.content: token for token, entry in added.items()}

    def controls(self, with_tools: bool) -> dict[int, str]:
        """The tokens that mark the parts of a reply, with their names. Without tools, the tags of
        a call are words like any other, unless the tokenizer calls them special."""
        if with_tools not in self._controls:
            form, wrapper = self.reply_format.calls, self.reply_format.wrapper or ()
            always = {*THINKING_MARKERS, *wrapper[:2], *self._special.marked}
            names = {*markers(self.added_tokens()), *form.markers, *form.openings, *wrapper[:2]}
            names = names if with_tools or form.answer_opening else names & always
            ids = ((self._needed_for("chat").token_to_id(name), name) for name in sorted(names))
            self._controls[with_tools] = {token: name for token, name in ids if token is not None}
        return self._controls[with_tools]

    def encode_chat(
        self,
        messages: Sequence[Any],
        options: Mapping[str, object],
        tools: Sequence[Tool] = (),
        opening: str = "",
        parse_special: bool = False,
        context: int | None = None,
    ) -> Encoded:
        """`opening` is the start of the assistant's answer, for the model to continue."""
        if self.template is None:
            raise KapitsaError("the model has no chat template: give it a string or token ids")
        special = None if parse_special else self._special
        rendered = self.template.render(messages, options, tools, special)
        tags, end = self.reply_format.reasoning, rendered.rstrip()
        start: Start = "answer" if opening else "turn"
        if tags and end.endswith(tags.open + tags.label):
            if opening:
                raise KapitsaError(
                    "an assistant's message cannot be continued while thinking is on"
                )
            start = "reasoning"
        elif tags and not opening and end.endswith(tags.close):
            start = "no reasoning"
        opening = checks.text("the opening", opening)
        header = self.reply_format.calls.answer_opening.removeprefix(ASSISTANT) if opening else ""
        text, plain = self._special.resolve(
            rendered + header + (special.escape(opening, own_tags=True) if special else opening)
        )
        self._refuse_beyond(context, text, plain)
        in_chain = tags and not opening and messages[-1]["role"] == "tool"
        lasting = (
            self._lasting_turns(rendered, messages, options, tools, special) if in_chain else None
        )
        return Encoded(self._ids(text, plain=plain), start, lasting)

    def _lasting_turns(
        self,
        text: str,
        messages: Sequence[object],
        options: Mapping[str, object],
        tools: Sequence[Tool],
        special: "SpecialTokens | None",
    ) -> int | None:
        """A new question makes some templates drop the reasoning of all turns since the last."""
        if self.template is None or self._turn_token is None:
            return None
        more = [{"role": "assistant", "content": "."}, {"role": "user", "content": "."}]
        try:
            later = self.template.render([*messages, *more], options, tools, special)
        except KapitsaError:
            return None
        common, name = os.path.commonprefix([text, later]), self.piece(self._turn_token)  # noqa: RUF071
        return common.count(name) - common.count(self._special.mark + name) - 1

    def turn_boundaries(self, prompt: Encoded) -> list[int]:
        """Where later prompts are likely to part from this one: after a system prompt, and before
        the turns that may be edited or rendered anew."""
        starts = [at for at, token in enumerate(prompt.ids) if token == self._turn_token]
        changing = starts[prompt.lasting_turns :][:1] if prompt.lasting_turns else []
        return sorted({*starts[1:2], *changing, *starts[-3:]})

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

    def special_stops(self, stops: Sequence[str]) -> dict[int, str]:
        """The stop strings that start with a special token, as "<|im_start|>user" does, by it."""
        if stops:
            self._needed_for("stop strings")
        return {
            token: text
            for text in reversed(stops)
            for name, token in self._special.marked.items()
            if text.lstrip().startswith(name)
        }

    @cached_property
    def spellings(self) -> list[bytes]:
        """What each token adds to a text."""
        tokenizer = self._needed_for("grammars and spelled logprobs")
        return token_bytes(tokenizer, self._stored_spellings())

    def spell_out(self, text: bytes) -> list[int]:
        """Tokens that add exactly these bytes in the middle of a text, if there are any."""
        ids = self._ids(text.decode(errors="ignore"), add_special_tokens=False)
        if b"".join(self.spellings[token] for token in ids) == text:
            return ids
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {text[0]: token for token, text in enumerate(self.spellings) if len(text) == 1}

    def decode(self, ids: Sequence[int]) -> str:
        """With the names of special tokens."""
        text: str = self._needed_for("decoded ids").decode(ids, skip_special_tokens=False)
        return text

    def piece(self, token: int) -> str:
        """A token's text, which for a special one is its name."""
        return self._loaded.decode([token], skip_special_tokens=False) if self._loaded else ""

    def name_of(self, token: int) -> str:
        """A token as a person can read it."""
        text = self.piece(token)
        return repr(text) if text else f"#{token}"


def _longest_of(words: Iterable[str]) -> str:
    """A pattern in the shape of a trie, whose time does not grow with the number of words."""
    words = sorted(words)
    branches = "|".join(
        re.escape(first) + _longest_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, words), lambda word: word[0])
    )
    return branches and f"(?:{branches}){'?' if '' in words else ''}"


def _starts_of(names: set[str], own_tags: set[str], spare_own: bool) -> re.Pattern[str]:
    return re.compile(f"(?={_longest_of(names - own_tags if spare_own else names) or '(?!)'})")


def _new_mark() -> str:
    return str(10**24 + secrets.randbelow(10**24))


class SpecialTokens:
    """Tells the special tokens that a template writes from their names in the text it was given.

    Before the template runs, a mark is put in front of each name in the caller's text. The mark is
    a secret number, so the text cannot forge or remove it, and it survives filters like `tojson`.
    Afterwards the marks are taken out, and only names that had none become special tokens.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, tags: Container[str], own_tags: set[str]
    ) -> None:
        """`tags` count as special tokens, even if the tokenizer does not mark them so."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().items()
        self._entries = {t: e for t, e in added if e.content and (e.special or e.content in tags)}
        self.marked = {e.content: token for token, e in self._entries.items() if e.special}
        self.ids = {entry.content: token for token, entry in self._entries.items()}
        self._name_starts = cache(partial(_starts_of, set(self.ids), own_tags))  # few texts need it
        self.mark = _new_mark()
        self.alias_pattern = rf"<{self.mark[::-1]}:\d+>"

    @cached_property
    def _names(self) -> re.Pattern[str]:
        return re.compile(_longest_of(self.ids) or "(?!)")

    @cached_property
    def _open_ends(self) -> re.Pattern[str]:
        beginnings = {name[:size] for name in self.ids for size in range(1, len(name))}
        return re.compile(rf"(?={_longest_of(beginnings) or '(?!)'}\s*\Z)")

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
            text = self._name_starts(own_tags).sub(self.mark, text)
        return self.seal(text)

    @property
    def seal(self) -> Callable[[str], str]:
        """Marks the start of a name at a text's end, which what follows could complete."""
        return partial(self._open_ends.sub, self.mark)

    def stand_ins(self) -> tuple["SpecialTokens", "SpecialTokens"]:
        """Two copies for one rendering, whose new marks differ in every digit. A template that is
        shown only these cannot give away the lasting mark."""
        _ = self._names, self._open_ends  # so that copies share them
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
