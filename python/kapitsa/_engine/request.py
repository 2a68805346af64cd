"""The one request that Python, the commands and every API build, and its way to a job."""

import contextlib
import difflib
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Self, TypedDict

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.cancellation import check_cancelled
from kapitsa._base.errors import KapitsaError, PromptTooLongError, notice
from kapitsa._base.forks import without_forks
from kapitsa._chat.prompt.infill import Infill
from kapitsa._chat.prompt.tokenizer import Encoded, Tokenizer
from kapitsa._chat.reply.constraint import CallGrammar, ModelGrammars, ReplyConstraint
from kapitsa._chat.tools import ToolSet
from kapitsa._engine.constraint import Constraint, PackedConstraint
from kapitsa._engine.job import Job
from kapitsa._engine.prompt_progress import OnProgress
from kapitsa._engine.python_tools import schema_of, tool_set
from kapitsa._formats.settings import Settings

Prompt = str | Iterable[int] | Sequence[Mapping[str, Any]]

ACCEPT_RULES = ("match", "ratio")


class Options(TypedDict, total=False):
    """Python's keywords. `LLM.generate` describes each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    ignore_eos: bool | None
    speculate: bool | None
    rows: int | None
    chain: bool | None
    accept: str | None
    json_schema: Mapping[str, Any] | type | None
    constraint: Constraint | None
    trace: bool | None
    enable_thinking: bool | None
    template_options: Mapping[str, Any] | None
    parse_special: bool | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    min_tokens: int | None
    stop_token_ids: Collection[int] | None
    prediction: str | None
    cache_salt: str | None
    cache_prompt: bool | None
    tools: Sequence[Callable[..., object] | Mapping[str, Any]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    on_progress: OnProgress | None


OPTION_NAMES = tuple(Options.__annotations__)


def _stops(name: str, value: object) -> list[str]:
    given = [value] if isinstance(value, str) else checks.items(name, value, any_order=True)
    return [checks.text("each stop string", text) for text in given]


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, "a dict from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        is_json_key = isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key)
        token = checks.integer(f"each token id in {name}", int(key) if is_json_key else key)
        biases[token] = checks.real(f"each value in {name}", bias)
    return biases


def _salt(name: str, value: object) -> str:
    if not (salt := checks.text(name, value)):  # likely an unset variable, which isolates nothing
        raise KapitsaError(f"{name} must not be empty")
    return salt


def _instance(kind: Any, expected: str, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise checks.wrong_type(name, expected, value)
    return value


def _option(check: Callable[..., object], **settings: object) -> Any:
    return field(default=None, metadata={"check": partial(check, **settings)})


@dataclass
class Request:
    """An option that is None was not given. `set` checks an option's type, and C++ its range."""

    prompt: Prompt = ""
    max_tokens: int | None = _option(checks.integer)
    min_tokens: int | None = _option(checks.integer)
    temperature: float | None = _option(checks.real)
    top_k: int | None = _option(checks.integer)
    top_p: float | None = _option(checks.real)
    min_p: float | None = _option(checks.real)
    seed: int | None = _option(checks.integer, allowed=range(2**64))
    repetition_penalty: float | None = _option(checks.real)
    presence_penalty: float | None = _option(checks.real)
    frequency_penalty: float | None = _option(checks.real)
    logit_bias: dict[int, float] | None = _option(_biases)
    stop: list[str] | None = _option(_stops)
    stop_token_ids: list[int] | None = _option(checks.integers, any_order=True)
    ignore_eos: bool | None = _option(checks.flag)
    logprobs: int | None = _option(checks.integer)
    speculate: bool | None = _option(checks.flag)
    rows: int | None = _option(checks.integer)
    chain: bool | None = _option(checks.flag)
    accept: str | None = _option(checks.choice, choices=ACCEPT_RULES)
    prediction: str | None = _option(checks.text)
    trace: bool | None = _option(checks.flag)
    cache_salt: str | None = _option(_salt)
    cache_prompt: bool | None = _option(checks.flag)
    json_schema: dict[str, Any] | None = _option(schema_of)
    constraint: Constraint | None = _option(partial(_instance, Constraint, "a kapitsa.Constraint"))
    parse_special: bool | None = _option(checks.flag)
    on_progress: OnProgress | None = _option(partial(_instance, Callable, "a function"))
    variables: dict[str, Any] = field(default_factory=dict)  # of the chat template
    tools: ToolSet = field(default_factory=ToolSet)
    opening: str = ""  # of the assistant's message, for the model to continue
    suffix: str | None = None  # what follows the text that the model fills in
    reasoning_budget: int | None = None  # in tokens

    def set(self, name: str, value: object) -> None:
        setattr(self, name, None if value is None else _CHECKS[name](name, value))

    def over(self, defaults: "Request") -> Self:
        """With the options that it leaves out taken from another. A default limit gives way."""
        taken = {name: getattr(defaults, name) for name in _CHECKS if getattr(self, name) is None}
        merged = replace(self, **taken)
        if merged.max_tokens and merged.min_tokens and merged.max_tokens < merged.min_tokens:
            if self.max_tokens is None:
                merged.max_tokens = merged.min_tokens
            elif self.min_tokens is None:
                merged.min_tokens = merged.max_tokens
        merged.rows = self.rows if self.speculate is False else merged.rows
        return merged


_CHECKS = {item.name: item.metadata["check"] for item in fields(Request) if item.metadata}
_SAMPLING = ["temperature", "top_k", "top_p", "min_p"]
_SAMPLING += ["repetition_penalty", "presence_penalty", "frequency_penalty"]
_AS_THEY_ARE = ["max_tokens", "min_tokens", "logprobs", "rows", "speculate", "trace", "stop"]
_AS_THEY_ARE += ["cache_salt", "cache_prompt"]


class Preparer:
    """For one model. It never touches the engine, so any thread may use it during a pass."""

    def __init__(
        self,
        vocabulary: int,
        token_bytes: Callable[[int], bytes],
        settings: Settings,
        grammars: ModelGrammars,
        context: int,
        drafters: Sequence[str],
        draft_tokenizers: Mapping[int, Tokenizer],  # of the drafters with another vocabulary
    ) -> None:
        self._vocabulary, self._token_bytes, self._context = vocabulary, token_bytes, context
        self._settings, self._tokenizer, self.grammars = settings, grammars.tokenizer, grammars
        self._drafters, self._draft_tokenizers = drafters, draft_tokenizers
        self._may_think_greedily = "temperature" not in settings.defaults  # until that is said

    def request(self, prompt: Prompt, options: Mapping[str, Any]) -> Request:
        """From Python's keywords. One that is neither ours nor the template's is an error."""
        request, template = Request(prompt), self._tokenizer.template
        if (given := options.get("template_options")) is not None:
            request.variables |= _instance(Mapping, "a dict", "template_options", given)
        for name, value in options.items():
            if name in _CHECKS:
                request.set(name, value)
            elif name == "enable_thinking" and value is not None:
                request.variables[name] = checks.flag(name, value)
            elif name not in OPTION_NAMES:
                if template is None or name not in template.option_names:
                    close = difflib.get_close_matches(name, OPTION_NAMES, n=1)
                    every = f"there are {', '.join(OPTION_NAMES)}"
                    hint = f"did you mean {close[0]}?" if close else every
                    raise KapitsaError(f"unknown option {name}: {hint}")
                request.variables[name] = value
        variable = request.variables.pop("tools", None)
        tools = variable if options.get("tools") is None else options["tools"]
        choice, parallel = options.get("tool_choice"), options.get("parallel_tool_calls")
        request.tools = tool_set(tools, choice, parallel)
        return request

    def checked(self, options: Mapping[str, Any]) -> Request:
        """A request without a prompt, for options that many will share."""
        request = self.request("", options)
        if request.constraint is not None:
            raise KapitsaError("a constraint follows one reply, so a batch cannot share it")
        self.job(request, Encoded([0]))
        return request

    def prepare(self, request: Request) -> Job:
        submitted = time.perf_counter()
        job = self.job(request, self.encode(request), submitted)
        job.explains_silence = isinstance(request.prompt, str) and bool(self._tokenizer.template)
        return job

    def encode(self, request: Request, bounded: bool = True) -> Encoded:
        """If it is `bounded`, a prompt that leaves no place for a reply is refused, cheaply."""
        check_cancelled()
        with without_forks():
            encoded = self._encode(request, self._context if bounded else None)
            if bounded and len(encoded.ids) >= self._context:
                raise PromptTooLongError(len(encoded.ids), self._context)
            drafts = bounded and request.speculate is not False and request.suffix is None
            return replace(encoded, draft_prompts=self._drafts(request, encoded) if drafts else {})

    def encode_for_scoring(self, request: Request) -> Encoded:
        """It needs no place for a reply. Only a prompt far too long is refused here."""
        try:
            with without_forks():
                return self._encode(request, self._context + 1)
        except PromptTooLongError as error:
            count = f"{error.tokens}{'' if error.exact else ' or more'}"
            raise KapitsaError(
                f"the input is too long: {count} tokens in a context of {self._context}"
            ) from None

    def _encode(self, request: Request, context: int | None) -> Encoded:
        tokenizer, prompt, tools = self._tokenizer, request.prompt, request.tools.tools
        if request.suffix is not None:
            return Infill(tokenizer, self._context).encode(prompt, request.suffix)
        if isinstance(prompt, str):
            ids = tokenizer.encode(checks.text("the prompt", prompt), context)
        elif not checks.is_list(prompt):
            raise checks.wrong_type("the prompt", "a string, messages or token ids", prompt)
        elif (items := checks.items("the prompt", prompt)) and isinstance(items[0], Mapping):
            request.prompt, special = items, bool(request.parse_special)
            variables, opening = request.variables, request.opening
            return tokenizer.encode_chat(items, variables, tools, opening, special, context)
        elif context is not None and len(items) >= context:
            raise PromptTooLongError(len(items), context)
        else:
            ids = [checks.integer("a token id in the prompt", item) for item in items]
        for name in [*request.variables, *["tools"] * bool(tools)]:
            raise KapitsaError(f"{name} is for the chat template, which only messages go through")
        return Encoded(ids)

    def _drafts(self, request: Request, encoded: Encoded) -> dict[int, list[int]]:
        """A drafter with another vocabulary guesses best under its own chat template. If that
        fails, it reads the text of the target's prompt."""
        prompts = {}
        for drafter, tokenizer in self._draft_tokenizers.items():
            with contextlib.suppress(KapitsaError):
                if isinstance(request.prompt, str):
                    prompts[drafter] = tokenizer.encode(request.prompt)
                elif encoded.start != "text" and tokenizer.template is not None:
                    known, given = tokenizer.template.option_names, request.variables.items()
                    options = {k: v for k, v in given if k in known or isinstance(v, list)}
                    prompts[drafter] = tokenizer.encode_chat(
                        list(request.prompt), options, request.tools.tools, request.opening
                    ).ids
        return prompts

    def job(self, request: Request, prompt: Encoded, submitted: float = 0) -> Job:
        check_cancelled()
        with without_forks():
            native = self._native(request, prompt)
            calls = CallGrammar(self.grammars, request.tools) if request.tools.tools else None
            answer, schema = None, request.json_schema
            if request.tools.required or schema is not None:
                self._check_demand(request)
                if calls is None:
                    answer = self.grammars.json(schema or {}, prompt.start != "text")
                else:
                    answer = calls.demanded(None if request.tools.required else schema)
            elif calls is not None and any(tool.strict for tool in request.tools.tools):
                calls.after_opening()  # now, so that a schema's fault shows before the reply
            parser = self._tokenizer.reply_format.parser(
                self._tokenizer,
                self._token_bytes,
                prompt.start,
                calls,
                answer,
                native.trim_first_space,
            )
            callers = PackedConstraint(request.constraint) if request.constraint else None
            constraint, budget = None, request.reasoning_budget
            if calls or answer or budget:
                constraint = ReplyConstraint(self.grammars, parser, budget, callers)
            if constraint or callers:
                native.constraint = _core.python_constraint(constraint or callers)
        job = Job(native, parser, constraint, self._token_bytes, self._drafters, submitted)
        if request.on_progress is not None:
            job.report_to(request.on_progress)
        return job

    def _check_demand(self, request: Request) -> None:
        for other in ("ignore_eos", "constraint"):
            if getattr(request, other):
                raise KapitsaError(f"a schema or a demanded call cannot be combined with {other}")
        if request.opening:
            raise KapitsaError(
                "messages cannot end with the assistant's when a schema or call is demanded"
            )
        if not self._settings.end_tokens:
            raise KapitsaError("a schema needs an end token, and the model names none")

    @cached_property
    def _usual(self) -> Request:
        return self.request("", self._settings.defaults)

    def _native(self, given: Request, prompt: Encoded) -> _core.Request:
        usual, native = self._usual, _core.Request()
        request = given.over(usual)
        filters = given.top_k or given.min_p or given.top_p not in (None, 1)
        if given.temperature is None and filters:
            request.temperature = request.temperature or 1.0
        for target, names in ((native.sampling, _SAMPLING), (native, _AS_THEY_ARE)):
            for name in names:
                if getattr(request, name) is not None:
                    setattr(target, name, getattr(request, name))
        native.sampling.seed = secrets.randbits(64) if request.seed is None else request.seed
        native.sampling.logit_bias = (usual.logit_bias or {}) | (given.logit_bias or {})
        native.sampling.ratio_rule = request.accept == "ratio"
        native.chain = bool(request.chain) or request.accept == "ratio"
        native.special_stops = self._tokenizer.special_stops(native.stop)
        native.stop_token_ids = {*(request.stop_token_ids or ()), *prompt.end_tokens}
        native.end_tokens = [] if request.ignore_eos else self._settings.end_tokens
        native.prompt, native.draft_prompts = prompt.ids, dict(prompt.draft_prompts)
        native.boundaries = self._tokenizer.turn_boundaries(prompt)
        native.trim_first_space = self._settings.prefix_space and prompt.start not in (
            "text",
            "answer",
        )
        if request.prediction is not None:
            native.prediction = self._prediction(request.prediction)
        native.check(self._vocabulary, self._context, bool(self._drafters))

        thinks = self._tokenizer.reply_format.reasoning and prompt.start in ("turn", "reasoning")
        if thinks and self._may_think_greedily and request.temperature is None:
            self._may_think_greedily = False
            notice(
                "this model has no sampling defaults, so it reasons greedily and may repeat itself "
                "to the end of the context: set temperature, or max_tokens"
            )
        return native

    def _prediction(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode_reply(text, self._context)
        except PromptTooLongError:
            raise KapitsaError(
                f"the prediction is too long: more tokens than the context of {self._context}"
            ) from None
