"""OpenAI's completions, which continue or score plain text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kapitsa import Logprob
from kapitsa._protocol.endpoint import (
    Echo,
    Event,
    Scores,
)
from kapitsa._protocol.fields import Fields, Json, checked, refuse
from kapitsa._protocol.openai_chat import Completion

MOST_COMPLETIONS = 1024  # prompts times n


class Text(Completion):
    _ID_PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"
    is_chat, default_max_tokens = False, 16

    def read(self, body: Fields) -> None:
        self._offsets: Counter[int] = Counter()  # characters in each choice so far
        self.prompts = _prompts(body.take("prompt"))
        self.read_options(body, zero_reads=True)
        self.read_choices(body)
        if len(self.prompts) * self.n > MOST_COMPLETIONS:
            refuse("prompt", f"may ask for at most {MOST_COMPLETIONS} completions, counting n")
        self.read_format(body.child("response_format"))
        self.echo, self.request.suffix = (
            bool(body.get("echo", bool)),
            body.get("suffix", str) or None,
        )
        if self.request.suffix and (self.echo or not isinstance(self.prompts[0], str)):
            refuse("suffix", "needs a prompt that is a string, and no echo")
        body.refuse_unless("tools", [])

    def _piece(self, index: int, event: Event) -> Json:
        return self._all(index, [event])

    def _all(self, index: int, events: Sequence[Event]) -> Json:
        texts: list[str] = []
        tokens: list[int] = []
        entries: list[Logprob | None] = []
        offsets: list[int] = []
        for event in events:
            if isinstance(event, str):
                texts.append(event)
            elif isinstance(event, Scores):
                tokens += (new := [entry.token for entry in event.logprobs])
                entries += event.logprobs
                offsets += self._places(index, new)
            elif isinstance(event, Echo):
                texts.append(event.text)
                if event.logprobs is not None:
                    tokens += (new := [event.first, *(entry.token for entry in event.logprobs)])
                    entries += [None, *event.logprobs]
                    offsets += self._places_in(event.text, new)
                self._offsets[index] = len(event.text)
        logprobs = {
            "tokens": map(self._name, tokens),
            "token_logprobs": (entry and entry.logprob for entry in entries),
            "top_logprobs": (e and {self._name(t): value for t, value in e.top} for e in entries),
            "text_offset": iter(offsets),
        }
        return {"text": "".join(texts), "logprobs": logprobs if tokens else None}

    def _name(self, token: int) -> str:
        """Parts of characters would all look alike, and here they are keys."""
        spelled = self.served.spelled(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _places(self, index: int, tokens: Sequence[int]) -> list[int]:
        places = []
        for token in tokens:
            places.append(self._offsets[index])
            self._offsets[index] += _characters(self.served.tokenizer.spellings[token])
        return places

    def _places_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """A tokenizer may have put a start token or a space before the prompt's own text."""
        data, at, characters, places = text.encode(), 0, 0, []
        for token in tokens:
            places.append(min(characters, len(text)))
            spelled = self.served.spelled(token)
            if at == 0 and not data.startswith(spelled):
                spelled = b"".join(self.served.tokenizer.spellings[token : token + 1]).lstrip(b" ")
            at, characters = at + len(spelled), characters + _characters(spelled)
        return places


def _characters(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _prompts(value: Any) -> list[str | list[int]]:
    if value is None:
        refuse("prompt", "is required")
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        kind = type(value[0])
        return [_prompt(checked("each prompt", item, kind)) for item in value]
    return [_prompt(value)]


def _prompt(value: Any) -> str | list[int]:
    if isinstance(value, str):
        return value
    if set(map(type, checked("prompt", value, list))) == {int}:  # far quicker, for millions
        return list(value)
    return [checked("each item of prompt", item, int) for item in value]
