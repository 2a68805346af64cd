"""What lies between the APIs and the model: a request in our terms, and its replies' events."""

import random
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from kapitsa import Logprob, Stats
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.reply.tool_calls import Item
from kapitsa._engine.reply import FinishReason
from kapitsa._engine.requests import Prompt
from kapitsa._protocol.custom_tools import CustomCall, CustomTool, InputPiece
from kapitsa._protocol.fields import ApiError, Fields
from kapitsa._protocol.tools import ToolUse

Json = dict[str, Any]

# Set for a reply that must be the same on every run.
id_source: ContextVar[random.Random | None] = ContextVar("id_source", default=None)


@dataclass
class ApiRequest:
    prompts: Sequence[Prompt]
    options: Json  # those of LLM.generate
    stream: bool
    chat: bool = True
    n: int = 1  # choices for each prompt
    variables: Json = field(default_factory=dict)  # for the template, which should read them
    optional_variables: Json = field(default_factory=dict)  # for the template, if it reads them
    tools: ToolUse = field(default_factory=ToolUse)
    custom_tools: dict[str, CustomTool] = field(default_factory=dict)  # among those, by name
    streams_custom_input: bool = False  # its API can withdraw a call whose input has begun
    schema: Json | None = None
    opening: str = ""  # of the assistant's message, for the model to continue
    suffix: str = ""  # what follows the text that the model fills in
    echo: bool = False
    reasoning_tokens: int | None = None  # the most
    counts_reasoning: bool = False
    prompt_only: bool = False  # it is read, and nothing is generated
    # These two count if neither the request nor the command line says anything.
    usual_max_tokens: int | None = None
    usual_thinking: bool | None = None


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Scores:
    logprobs: list[Logprob]


@dataclass(frozen=True)
class Echo:
    """The prompt, before its reply."""

    text: str
    first: int  # its first token, which has no logprob
    logprobs: list[Logprob] | None


@dataclass(frozen=True)
class End:
    reason: FinishReason
    tokens: int = 0
    stats: Stats | None = None  # if the engine had a part in it
    stop: str | None = None
    called: bool = False  # the reply has a tool call
    dropped: bool = False  # a call was begun in the stream, and came to nothing
    context_full: bool = False
    reasoning_tokens: int = 0

    @property
    def cut_short(self) -> bool:
        """Clients know that the calls of such a reply may be incomplete."""
        return self.reason == "length" or self.dropped


# In a stream, a CallBegun and its ArgumentsPieces come before each ToolCall or CallDropped.
Event = Item | CustomCall | InputPiece | Reasoning | Scores | Echo | End


@dataclass
class Usage:
    """Of a request so far. A prompt counts once, however many choices it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    stats: list[Stats] = field(default_factory=list)  # of the choices that have ended

    def total(self, name: str) -> int:
        return sum(getattr(stats, name) for stats in self.stats)

    @property
    def speculation(self) -> Json:
        counts = {name: self.total(name) for name in ("rounds", "drafted", "accepted")}
        reason = self.stats[0].no_speculation if self.stats else "nothing was generated"
        return counts | {"off_because": None if counts["drafted"] else reason}


@dataclass(frozen=True)
class Served:
    name: str
    tokenizer: Tokenizer

    def spelled(self, token: int) -> bytes:
        """A special token by its name."""
        return (
            b"".join(self.tokenizer.spellings[token : token + 1])
            or self.tokenizer.piece(token).encode()
        )

    def scored(self, entries: Iterable[Logprob]) -> Iterable[Json]:
        """In the shape that chat completions and responses share."""

        def one(token: int, logprob: float) -> Json:
            spelled = self.spelled(token)
            text = spelled.decode(errors="replace")
            return {"id": token, "token": text, "bytes": list(spelled), "logprob": logprob}

        return (
            one(entry.token, entry.logprob) | {"top_logprobs": [one(*top) for top in entry.top]}
            for entry in entries
        )


class Exchange(ABC):
    """One request in one API. It reads the body, and words the reply."""

    request: ApiRequest
    repeats = False  # its stream tells each part again when that is whole

    def __init__(self, served: Served, body: Fields) -> None:
        self.served = served
        body.get("model", str)  # there is one model, whatever the client calls it
        self.request = self.read(body)
        body.finish()

    @abstractmethod
    def read(self, body: Fields) -> ApiRequest: ...

    @abstractmethod
    def whole(self, choices: Sequence[tuple[Sequence[Event], End]], usage: Usage) -> Json: ...

    @abstractmethod
    def begin(self, usage: Usage) -> str:
        """This and the rest give server-sent events."""

    @abstractmethod
    def tell(self, choice: int, event: Event, usage: Usage) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event, since some clients do not count a comment as a sign of life."""

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...


def new_id(prefix: str) -> str:
    source = id_source.get()
    return prefix + (source.randbytes(12).hex() if source else secrets.token_hex(12))
