"""What lies between the APIs and the model: a request in our terms, and its reply's events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kapitsa import Logprob, Stats
from kapitsa._engine.reply import FinishReason
from kapitsa._engine.requests import Prompt
from kapitsa._server.fields import ApiError, Fields, checked, refuse
from kapitsa._server.tools import ToolUse
from kapitsa._text.tokenizer import Tokenizer
from kapitsa._text.tool_calls import ToolCall

MOST_STOPS = 64
LONGEST_STOP = 256

Json = dict[str, Any]

_OPTIONS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "seed": int,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "ignore_eos": bool,
    "speculate": bool,
    "rows": int,
    "parse_special": bool,
}


@dataclass
class ApiRequest:
    prompt: Prompt
    options: Json  # those of LLM.generate
    stream: bool
    chat: bool = True
    variables: Json = field(default_factory=dict)  # for the template, which must read them
    optional_variables: Json = field(default_factory=dict)  # for the template, if it reads them
    tools: ToolUse = field(default_factory=ToolUse)
    schema: Json | None = None
    opening: str = ""
    reasoning_tokens: int | None = None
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
class End:
    reason: FinishReason
    stop: str | None
    called: bool  # the reply has a tool call
    tokens: int
    stats: Stats

    @property
    def speculation(self) -> Json:
        counts = {name: getattr(self.stats, name) for name in ("rounds", "drafted", "accepted")}
        return counts | {"off_because": self.stats.no_speculation}


Event = str | Reasoning | ToolCall | Scores | End


@dataclass(frozen=True)
class Served:
    name: str
    tokenizer: Tokenizer


class Exchange(ABC):
    """One request in one API. It reads the body, and words the reply."""

    request: ApiRequest

    def __init__(self, served: Served, body: Fields) -> None:
        self.served = served
        body.get("model", str)  # there is one model, whatever the client calls it
        self.request = self.read(body)
        body.finish()

    @abstractmethod
    def read(self, body: Fields) -> ApiRequest: ...

    @abstractmethod
    def whole(self, events: Sequence[Event], end: End) -> Json: ...

    @abstractmethod
    def begin(self, prompt_tokens: int) -> str:
        """This and the rest give server-sent events."""

    @abstractmethod
    def tell(self, event: Event) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event, since some clients do not count a comment as a sign of life."""

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def read_options(body: Fields, stop_key: str) -> Json:
    """The sampling fields, which all routes share."""
    options: Json = {name: body.get(name, kind) for name, kind in _OPTIONS.items()}
    if isinstance(seed := options["seed"], int):
        options["seed"] = None if seed == -1 else seed % 2**64
    if options["top_k"] == -1:
        options["top_k"] = 0
    if options["top_p"] == 0:
        options |= {"top_p": None, "top_k": 1}
    options["max_tokens"] = body.get("max_tokens", int)
    options["stop"] = _stops(stop_key, body.take(stop_key))
    return {name: value for name, value in options.items() if value is not None}


def _stops(name: str, value: object) -> list[str] | None:
    if value is None:
        return None
    listed = [value] if isinstance(value, str) else checked(name, value, list)
    stops = [checked(f"each item of {name}", item, str) for item in listed]
    if len(stops) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in stops):
        refuse(name, f"may have at most {MOST_STOPS} strings of {LONGEST_STOP} characters")
    return [text for text in stops if text]


def read_thinking(body: Fields, request: ApiRequest) -> None:
    """Anthropic's `thinking`, which OpenAI clients send to other servers too."""
    request.variables = body.get("chat_template_kwargs", dict) or {}
    for name in request.variables.keys() & ("tools", "add_generation_prompt"):
        refuse(f"chat_template_kwargs.{name}", "is set by the server")
    if "thinking" not in body:
        return
    thinking = body.child("thinking")
    kind = thinking.choice("type", "enabled", "adaptive", "disabled")
    request.optional_variables["enable_thinking"] = kind != "disabled"
    request.reasoning_tokens = thinking.get("budget_tokens", int)
    if request.reasoning_tokens is not None and request.reasoning_tokens < 1:
        refuse("thinking.budget_tokens", "must be at least 1")
    thinking.ignore("display")
    thinking.finish()


def text_of(fields: Fields, key: str, separator: str = "\n\n") -> str:
    texts = []
    for part in fields.parts(key):
        part.choice("type", "text")
        texts.append(part.need("text", str))
    return separator.join(texts)
