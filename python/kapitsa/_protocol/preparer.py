"""From a request to jobs for the engine. That takes a while, so the event loop must not do it."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kapitsa import KapitsaError
from kapitsa._base.cancellation import check_cancelled
from kapitsa._base.errors import PromptTooLongError
from kapitsa._base.forks import without_forks
from kapitsa._chat.prompt.tokenizer import Encoded
from kapitsa._engine.requests import Guidance, Job, Prompt
from kapitsa._engine.runtime import Runtime
from kapitsa._protocol.custom_tools import check_grammars
from kapitsa._protocol.endpoint import ApiRequest, Json
from kapitsa._protocol.fields import Tolerance, refuse, too_long
from kapitsa._protocol.infill import Infill

_SEED_STEP = 0x9E3779B97F4A7C15  # between choices, so that nearby seeds share none


@dataclass(frozen=True)
class Choice:
    ids: list[int]  # of its prompt
    job: Job | None  # None if nothing is to be generated
    echo: str | None = None  # the prompt's text, if it comes first


class Preparer:
    def __init__(self, runtime: Runtime, defaults: Mapping[str, Any], tolerance: Tolerance) -> None:
        """`defaults` are options of LLM.generate, which a request's own replace."""
        self._runtime, self._tolerance = runtime, tolerance
        self._requests = runtime.requests
        self._tokenizer = runtime.tokenizer
        self._context = runtime.context
        self._defaults = dict(defaults)
        self._variables = dict(self._defaults.pop("template_options", {}))
        if "enable_thinking" in self._defaults:
            self._variables["enable_thinking"] = self._defaults.pop("enable_thinking")
        self._requests.check_options(self._defaults)
        if self._variables:
            runtime.tokenize(
                [{"role": "user", "content": "."}], {"template_options": self._variables}
            )

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self._tokenizer, self._context)

    def encode(self, request: ApiRequest, prompt: Prompt, bounded: bool = True) -> Encoded:
        check_cancelled()
        if request.suffix:
            return self._infill.encode(prompt, request.suffix)
        options: Json = (
            {"template_options": self._template_options(request)} if request.chat else {}
        )
        given = self._defaults | request.options
        options |= {name: given.get(name) for name in ("parse_special", "speculate")}
        if request.prompt_only and not request.chat:
            return self._requests.encode_for_scoring(prompt, options)
        return self._requests.encode(prompt, options, request.opening, bounded)

    def prepare(self, request: ApiRequest) -> list[Choice]:
        """The choices of the first prompt, then those of the second, and so on."""
        options: Json = {"max_tokens": request.usual_max_tokens} | self._defaults | request.options
        if options.get("speculate") is False:
            options["rows"] = request.options.get("rows")
        if options["max_tokens"] and options.get("min_tokens"):  # a default gives way
            if "max_tokens" not in request.options:
                options["max_tokens"] = max(options["max_tokens"], options["min_tokens"])
            elif "min_tokens" not in request.options:
                options["min_tokens"] = min(options["max_tokens"], options["min_tokens"])
        if request.suffix:
            options["stop_token_ids"] = [
                *options.get("stop_token_ids", ()),
                *self._infill.end_tokens,
            ]
        if "logprobs" in options or request.counts_reasoning:
            _ = self._tokenizer.spellings  # made here, since the event loop must not wait
        try:
            submitted = time.perf_counter()
            encoded = [self.encode(request, prompt) for prompt in request.prompts]
        except PromptTooLongError as error:
            raise too_long(error, self._context, "messages" if request.chat else "prompt") from None
        guidance = self._guidance(request)  # only now, since a refusal above is much cheaper
        pairs = zip(request.prompts, encoded, strict=True)
        return [
            c for pair in pairs for c in self._choices(request, *pair, options, guidance, submitted)
        ]

    def _choices(
        self,
        request: ApiRequest,
        prompt: Prompt,
        encoded: Encoded,
        options: Json,
        guidance: Guidance,
        submitted: float,
    ) -> Iterator[Choice]:
        echo = None
        if request.echo:
            echo = prompt if isinstance(prompt, str) else self._runtime.detokenize(encoded.ids)
        if request.prompt_only and not request.chat:
            self._requests.check_options(options)
            self._runtime.score(encoded.ids)  # which checks them, and runs nothing until it is read
            yield from [Choice(encoded.ids, None, echo)] * request.n
            return
        seed = options.get("seed")
        for at in range(request.n):
            check_cancelled()
            seeded = options | {"seed": None if seed is None else (seed + at * _SEED_STEP) % 2**64}
            yield Choice(
                encoded.ids, self._requests.job(encoded, seeded, submitted, guidance), echo
            )

    def _template_options(self, request: ApiRequest) -> Json:
        template = self._tokenizer.template
        if template is None:
            raise KapitsaError("the model has no chat template: use /v1/completions")
        usual = (
            {} if request.usual_thinking is None else {"enable_thinking": request.usual_thinking}
        )
        offered = usual | self._variables | request.optional_variables | request.variables
        if request.opening:  # the answer has begun, so the time for reasoning is past
            offered["enable_thinking"] = False
        for name in request.variables.keys() - template.option_names:
            if name != "enable_thinking" or offered[name] or template.reply_format.reasoning:
                field = f"chat_template_kwargs.{name[:80]}"
                self._tolerance.overlook(field, "is no option of the model's chat template")
        options = {name: offered[name] for name in offered.keys() & template.option_names}
        if "reasoning_effort" in options and not self._tolerance.strict:
            effort = template.nearest_effort(options.pop("reasoning_effort"))
            options |= {} if effort is None else {"reasoning_effort": effort}
        if request.tools.tools:
            options["tools"] = [tool.for_template() for tool in request.tools.tools]
        return options

    def _guidance(self, request: ApiRequest) -> Guidance:
        with without_forks():
            check_grammars(request.custom_tools.values())
            return self._compiled(request)

    def _compiled(self, request: ApiRequest) -> Guidance:
        grammar = None
        if request.tools.tools:
            grammar = request.tools.grammar(
                self._requests.grammars, self._tokenizer.reply_format.calls, request.schema
            )
        elif request.schema is not None:
            grammar = self._requests.json_grammar(request.schema, request.chat)
        if grammar is not None and request.opening:
            refuse("messages", "cannot end with the assistant's when a schema or call is demanded")
        single_call = None if request.tools.parallel else request.tools.schemas
        return Guidance(grammar, request.reasoning_tokens, single_call)
