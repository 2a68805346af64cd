"""What all APIs share: the fields that they have in common, and the events of their replies."""

import json
import random
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

from kapitsa import KapitsaError, Logprob, Stats, _core
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.reply import parser
from kapitsa._engine.proposers import Piece
from kapitsa._engine.reply import FinishReason
from kapitsa._engine.request import Prompt, Request
from kapitsa._engine.runtime import Runtime
from kapitsa._protocol.conversation import History, Tools
from kapitsa._protocol.custom_tools import CustomCall, InputPiece
from kapitsa._protocol.fields import ApiError, Fields, Json, checked, parse_json, refuse

MOST_STOPS = 64
LONGEST_STOP = 256
MOST_CHOICES = 128

_NO_LIMIT = 2**31 - 1
_WHOLE_NUMBERS = ("max_tokens", "min_tokens", "top_k", "rows")
_OPTIONS = ["temperature", "top_p", "min_p", "stop_token_ids", "ignore_eos", "speculate"]
_OPTIONS += ["repetition_penalty", "presence_penalty", "frequency_penalty"]
_OPTIONS += ["parse_special", "cache_salt", "cache_prompt"]
# Other servers' names for our fields.
_ALIASES = {
    "max_tokens": "max_completion_tokens max_output_tokens max_new_tokens n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "repetition_penalty": "repeat_penalty rep_pen",
    "seed": "random_seed",
    "ignore_eos": "ban_eos_token",
    "chat_template_kwargs": "chat_template_args",
    "thinking_budget": "thinking_budget_tokens thinking_token_budget",
}
# Each promises something about the reply that would not hold. Empty, false or 0 is off.
_UNENFORCED = (
    "grammar",
    "grammar_string",
    "ebnf",
    "regex",
    "guided_grammar",
    "guided_regex",
    "guided_choice",
    "structural_tag",
    "allowed_token_ids",
    "bad_words",
    "banned_strings",
    "banned_tokens",
    "custom_token_bans",
    "stop_regex",
    "include_stop_str_in_output",
    "no_stop_trim",
    "use_beam_search",
    "prompt_logprobs",
    "chat_template",
    "documents",
    "lora",
    "lora_path",
    "images",
    "image_data",
    "audio",
    "functions",
)

_compact = json.JSONEncoder(separators=(",", ":")).encode

# Set for a reply that must be the same on every run.
id_source: ContextVar[random.Random | None] = ContextVar("id_source", default=None)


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
    context_full: bool = False
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Proposed:
    """The tokens of the events before it, each with the drafter that guessed it."""

    pieces: list[Piece]


Event = parser.Event | CustomCall | InputPiece | Scores | Echo | Proposed | End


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
    runtime: Runtime
    defaults: Request  # from the command line

    @property
    def tokenizer(self) -> Tokenizer:
        return self.runtime.tokenizer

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


class Endpoint(ABC):
    """One request in one API. It reads the body into a Request, and words the reply."""

    is_chat: ClassVar[bool] = True
    repeats: ClassVar[bool] = False  # its stream gives each part again when that is whole
    streams_custom_input: ClassVar[bool] = False  # it can withdraw a call whose input has begun
    streams_overflow: ClassVar[bool] = False  # a prompt that is too long is an event of its stream
    default_max_tokens: ClassVar[int | None] = None
    default_thinking: ClassVar[bool | None] = None

    def __init__(self, served: Served, body: Fields, seed: int | None = None) -> None:
        """`seed` serves if the body has none."""
        self.served, self.request, self.tools = served, Request(), Tools()
        self.prompts: Sequence[Prompt] = []
        self.n = 1  # choices for each prompt
        self.echo = False
        self.prompt_only = False  # it is read, and nothing is generated
        self._hints: Json = {}  # for the template, if it reads them
        body.ignore("model")  # the service has chosen by it
        self.stream = bool(body.get("stream", bool))
        self.read(body)
        body.finish()
        if self.is_chat:
            self.request.variables = self._variables(body)
        for defaults in (
            Request(seed=seed),
            served.defaults,
            Request(max_tokens=self.default_max_tokens),
        ):
            self.request = self.request.over(defaults)

    @abstractmethod
    def read(self, body: Fields) -> None: ...

    @abstractmethod
    def whole(self, choices: Sequence[tuple[Sequence[Event], End]], usage: Usage) -> Json: ...

    @abstractmethod
    def begin(self, usage: Usage) -> str:
        """This and the rest give server-sent events."""

    @abstractmethod
    def stream_event(self, choice: int, event: Event, usage: Usage) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event, since some clients do not count a comment as a sign of life."""

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...

    def read_options(self, body: Fields, stop_key: str = "stop", zero_reads: bool = False) -> None:
        """With `zero_reads`, a limit of 0 asks only that the prompt be read."""
        if not body.strict:
            self._read_aliases(body, stop_key)
        for name in _UNENFORCED:
            if body.take(name):
                refuse(name, "is not supported")
        values = {name: body.take(name) for name in _OPTIONS}
        values |= {name: body.get(name, int) for name in _WHOLE_NUMBERS}
        seed = body.get("seed", int)
        values["seed"] = None if seed is None or seed == -1 else seed % 2**64
        values["top_k"] = 0 if values["top_k"] == -1 else values["top_k"]
        if values["top_p"] == 0 and values["top_p"] is not False:
            values |= {"top_p": None, "top_k": 1}
        if zero_reads and values["max_tokens"] == 0:
            self.prompt_only = True
            values |= {"max_tokens": 1, "min_tokens": 0}
        values["stop"] = _stops(stop_key, body.take(stop_key))
        values["logit_bias"] = _logit_bias(body.take("logit_bias"))
        values["prediction"] = _prediction(body)
        for name, value in values.items():
            try:
                self.request.set(name, value)
            except KapitsaError as error:
                raise ApiError(str(error), field=name) from None

    def _read_aliases(self, body: Fields, stop_key: str) -> None:
        """Turns other servers' fields into ours. A strict server leaves and refuses them."""
        if isinstance(body.peek("options"), dict):  # Ollama's
            for name, value in body.take("options").items():
                body.setdefault(name, value)
        for name, others in (_ALIASES | {stop_key: "stop stop_sequences"}).items():
            for other in others.split():
                body.setdefault(name, body.take(other))
        limit = body.get("max_tokens", int)
        unlimited = limit is not None and (limit in (-1, -2) or limit > _NO_LIMIT)
        body.setdefault("max_tokens", _NO_LIMIT if unlimited else limit)
        penalty = body.get("repetition_penalty", float)
        body.setdefault("repetition_penalty", 1 if penalty == 0 else penalty)  # meant as none
        self.request.set("json_schema", _others_schema(body))
        if not self.is_chat:
            return
        if isinstance(body.peek("think"), str):
            self.set_effort(body.take("think"))
        for name in ("think", "thinking"):
            if isinstance(body.peek(name), bool):
                body.setdefault("enable_thinking", body.take(name))
        thinking = body.get("thinking", dict) or {}
        if isinstance(reasoning := body.peek("reasoning"), dict):
            body.setdefault("thinking_budget", reasoning.pop("max_tokens", None))
        if (budget := body.get("thinking_budget", int)) is not None and budget >= 0:
            thinking = {"budget_tokens": budget} | thinking if budget else {"type": "disabled"}
        if thinking.get("budget_tokens") is not None:
            thinking = {"type": "enabled"} | thinking
        body.setdefault("thinking", thinking)

    def read_choices(self, body: Fields) -> None:
        """With their logprobs. Chat has a switch and `top_logprobs`, and completions a count."""
        self.n = 1 if (n := body.get("n", int)) is None else n
        if not 1 <= self.n <= MOST_CHOICES:
            refuse("n", f"must be from 1 to {MOST_CHOICES}, not {self.n}")
        body.refuse_unless("best_of", self.n, 1)
        kind: type[int] = bool if self.is_chat else int
        if type(body.peek("logprobs")) in (bool, int) and not body.strict:  # clients mix them up
            kind = type(body.peek("logprobs"))
        wanted, alternatives = body.get("logprobs", kind), body.get("top_logprobs", int)
        if wanted is not None and wanted is not False and (wanted or not self.is_chat):
            self.request.set("logprobs", alternatives or (0 if wanted is True else wanted))
        elif alternatives:
            refuse("top_logprobs", "needs logprobs to be true")

    def read_format(self, wanted: Fields) -> None:
        """A format of any of the APIs. Without a schema, JSON is any object."""
        if wanted.choice("type", "text", "json_object", "json_schema", default="text") != "text":
            inner = wanted.child("json_schema") if "json_schema" in wanted else wanted
            inner.ignore("name", "description", "strict")
            schema = inner.get("schema", dict)
            self.request.set("json_schema", {"type": "object"} if schema is None else schema)
        wanted.finish()

    def set_effort(self, effort: str | None, switches: bool = True) -> None:
        if effort:
            self._hints["reasoning_effort"] = effort
            self._hints |= {"enable_thinking": effort != "none"} if switches else {}

    def read_reasoning(self, body: Fields) -> None:
        """The `reasoning` of responses, which OpenRouter's clients send in chat too."""
        reasoning = body.child("reasoning")
        if (thinks := reasoning.get("enabled", bool)) is not None:
            self._hints["enable_thinking"] = thinks
        self.set_effort(reasoning.get("effort", str))
        reasoning.ignore("summary", "generate_summary")
        reasoning.finish()

    def read_thinking(self, body: Fields) -> str | None:
        """The switches of reasoning, and the template's other options. Returns Anthropic's
        `display`, whose `thinking` OpenAI's clients send to other servers too."""
        self.request.variables = body.get("chat_template_kwargs", dict) or {}
        for name in self.request.variables.keys() & ("tools", "add_generation_prompt"):
            refuse(f"chat_template_kwargs.{name}", "is set by the server")
        thinking = body.child("thinking")
        if thinking.rest():
            kind = thinking.choice("type", "enabled", "adaptive", "disabled", "between_tools")
            self._hints["enable_thinking"] = kind in ("enabled", "adaptive")
        if (thinks := body.get("enable_thinking", bool)) is not None:
            self._hints["enable_thinking"] = thinks
        self.request.reasoning_budget = budget = thinking.get("budget_tokens", int)
        if budget is not None and budget < 1:
            refuse("thinking.budget_tokens", "must be at least 1")
        display = thinking.get("display", str)
        thinking.finish()
        return display

    def _variables(self, body: Fields) -> Json:
        """Those that the template reads."""
        template, given = self.served.tokenizer.template, self.request.variables
        if template is None:
            raise KapitsaError("the model has no chat template: use /v1/completions")
        usual = {} if self.default_thinking is None else {"enable_thinking": self.default_thinking}
        offered = usual | self.served.defaults.variables | self._hints | given
        if self.request.opening:  # the answer has begun, so the time for reasoning is past
            offered["enable_thinking"] = False
        for name in given.keys() - template.option_names:
            if name != "enable_thinking" or offered[name] or template.reply_format.reasoning:
                body.warn(
                    f"chat_template_kwargs.{name[:80]}", "is no option of the model's chat template"
                )
        variables = {name: offered[name] for name in offered.keys() & template.option_names}
        if "reasoning_effort" in variables and not body.strict:
            effort = template.nearest_effort(variables.pop("reasoning_effort"))
            variables |= {} if effort is None else {"reasoning_effort": effort}
        return variables


def _stops(name: str, value: object) -> list[str] | None:
    if value is None:
        return None
    listed = [value] if isinstance(value, str) else checked(name, value, list)
    stops = [checked(f"each item of {name}", item, str) for item in listed]
    if len(stops) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in stops):
        refuse(name, f"may have at most {MOST_STOPS} strings of {LONGEST_STOP} characters")
    return [text for text in stops if text]


def _logit_bias(value: Any) -> Json | None:
    """llama.cpp also takes a list of pairs, and false for a ban."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): bias for token, bias in value}
    if value is None:
        return None
    biases = checked("logit_bias", value, dict).items()
    return {token: -_core.MOST_BIAS if bias is False else bias for token, bias in biases}


def _prediction(body: Fields) -> str | None:
    if isinstance(body.peek("prediction"), str):
        return body.get("prediction", str)
    return History().text(body.child("prediction"), "content", "") or None


def _others_schema(body: Fields) -> Json | None:
    """As llama.cpp, vLLM and Ollama take one."""
    structured = body.child("structured_outputs")
    body.setdefault("json_schema", structured.take("json"))
    body.setdefault("format", "json" if structured.take("json_object") else None)
    for name in ("regex", "choice", "grammar", "structural_tag"):
        structured.refuse_unless(name)
    structured.finish()
    for other in ("guided_json", "format"):
        body.setdefault("json_schema", body.take(other))
    if not isinstance(body.peek("json_schema"), str):
        return body.get("json_schema", dict)
    if (text := body.take("json_schema")) in ("json", "text", ""):
        return {"type": "object"} if text == "json" else None
    try:
        return checked("json_schema", parse_json(text.encode(), mend=True), dict)
    except ApiError:
        refuse("json_schema", "must be a schema, or its JSON as a string")


def new_id(prefix: str) -> str:
    source = id_source.get()
    return prefix + (source.randbytes(12).hex() if source else secrets.token_hex(12))


def encode(value: object) -> Iterator[str]:
    """JSON, in which any iterable is a list. Its items are made and encoded one by one, because
    `json.dumps` holds the GIL, and for a reply's logprobs that would be for seconds."""
    if isinstance(value, dict):
        yield "{"
        for at, (key, item) in enumerate(value.items()):
            yield f"{',' if at else ''}{json.dumps(key)}:"
            yield from encode(item)
        yield "}"
    elif isinstance(value, Iterable) and not isinstance(value, str):
        yield "["
        for at, item in enumerate(value):
            yield "," if at else ""
            yield from encode(item) if isinstance(value, list) else [_compact(item)]
        yield "]"
    else:
        yield json.dumps(value)


def data_event(data: object) -> str:
    try:
        return f"data: {_compact(data)}\n\n"
    except TypeError:  # it has an iterable of logprobs
        return f"data: {''.join(encode(data))}\n\n"


def named_event(kind: str, /, **fields: object) -> str:
    return f"event: {kind}\n{data_event({'type': kind, **fields})}"
