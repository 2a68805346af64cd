"""From a prompt and its options to a checked request for the engine."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, PromptTooLongError, notice
from kapitsa._base.forks import without_forks
from kapitsa._chat.grammar.lark import json_grammar
from kapitsa._chat.grammar.matcher import Grammar
from kapitsa._chat.prompt.tokenizer import Encoded, Tokenizer
from kapitsa._chat.reply.grammar import Packed, grammars_for
from kapitsa._chat.reply.reasoning import ReasoningStart
from kapitsa._chat.reply.single_call import EndAfterCall
from kapitsa._chat.reply.thinking import Thinking
from kapitsa._chat.reply.tool_calls import Schemas, ToolCallParser
from kapitsa._engine.draft_prompts import draft_prompts
from kapitsa._engine.options import make_request, template_options
from kapitsa._formats.settings import Settings

Prompt = str | Iterable[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Job:
    """A checked request, ready for the engine."""

    request: _core.Request
    reasoning: ReasoningStart | None
    submitted: float
    tokenize_s: float


@dataclass(frozen=True)
class Guidance:
    """What the server can ask of a reply, beyond the public options."""

    grammar: Grammar | None = None  # for the answer
    reasoning_tokens: int | None = None  # the most
    single_call: Schemas | None = None  # of the tools, if the reply ends with its first call


_UNGUIDED = Guidance()


class Requests:
    """For one model. It never touches the engine, so any thread may use it during a pass."""

    def __init__(
        self,
        model: _core.Model,
        settings: Settings,
        tokenizer: Tokenizer,
        context: int,
        has_drafters: bool,
        draft_tokenizers: Mapping[int, Tokenizer],
    ) -> None:
        self._draft_tokenizers = draft_tokenizers
        self._vocabulary, self._context, self._has_drafters = (
            model.vocabulary,
            context,
            has_drafters,
        )
        self._settings, self._tokenizer = settings, tokenizer
        self.grammars = grammars_for(tokenizer, settings.end_tokens)
        tags = tokenizer.reply_format.reasoning
        self._thinking = tags and Thinking(tokenizer, tags, settings.end_tokens)
        self._may_think_greedily = "temperature" not in settings.defaults  # until that is said

    def encode(
        self, prompt: object, options: Mapping[str, Any], opening: str = "", bounded: bool = True
    ) -> Encoded:
        """If it is `bounded`, a prompt that leaves no place for a reply is refused, cheaply."""
        with without_forks():
            encoded = self._encode(prompt, options, opening, self._context if bounded else None)
        if bounded and len(encoded.ids) >= self._context:
            raise PromptTooLongError(len(encoded.ids), self._context)
        drafts = bounded and self._draft_tokenizers and options.get("speculate") is not False
        if drafts and isinstance(prompt, Sequence) and (encoded.is_chat or isinstance(prompt, str)):
            passed = template_options(options, self._tokenizer)
            with without_forks():
                own = draft_prompts(self._draft_tokenizers, prompt, passed, opening)
            return replace(encoded, draft_prompts=own)
        return encoded

    def _prediction(self, text: object) -> list[int]:
        try:
            return self._tokenizer.encode_reply(checks.text("prediction", text), self._context)
        except PromptTooLongError:
            raise KapitsaError(
                f"the prediction is too long: more tokens than the context of {self._context}"
            ) from None

    def encode_for_scoring(self, prompt: object, options: Mapping[str, Any]) -> Encoded:
        """It needs no place for a reply. Only a prompt far too long is refused here."""
        try:
            with without_forks():
                return self._encode(prompt, options, "", self._context + 1)
        except PromptTooLongError as error:
            count = f"{error.tokens}{'' if error.exact else ' or more'}"
            raise KapitsaError(
                f"the input is too long: {count} tokens in a context of {self._context}"
            ) from None

    def _encode(
        self, prompt: object, options: Mapping[str, Any], opening: str, context: int | None
    ) -> Encoded:
        parse_special = checks.flag("parse_special", options.get("parse_special") or False)
        tokenizer = self._tokenizer
        passed = template_options(options, tokenizer)
        if isinstance(prompt, str):
            ids = tokenizer.encode(checks.text("the prompt", prompt), context)
        elif not checks.is_list(prompt):
            raise checks.wrong_type("the prompt", "a string, messages or token ids", prompt)
        elif (items := checks.items("the prompt", prompt)) and isinstance(items[0], Mapping):
            return tokenizer.encode_chat(items, passed, opening, parse_special, context)
        elif context is not None and len(items) >= context:
            raise PromptTooLongError(len(items), context)
        else:
            ids = [checks.integer("a token id in the prompt", item) for item in items]
        for name in passed:
            raise KapitsaError(f"{name} is for the chat template, which only messages go through")
        return Encoded(ids)

    def _request(
        self, prompt: Encoded, options: Mapping[str, Any], guidance: Guidance
    ) -> _core.Request:
        request = make_request(options, self._settings, self._tokenizer)
        thinks = prompt.reasoning is not None and not prompt.reasoning.closed
        chosen = options.get("temperature") is not None or request.sampling.temperature
        if thinks and self._may_think_greedily and not chosen:
            self._may_think_greedily = False
            notice(
                "this model has no sampling defaults, so it reasons greedily and may repeat itself "
                "to the end of the context: set temperature, or max_tokens"
            )
        request.prompt = prompt.ids
        request.draft_prompts = dict(prompt.draft_prompts)
        if options.get("prediction") is not None:
            request.prediction = self._prediction(options["prediction"])
        request.boundaries = self._tokenizer.turn_boundaries(prompt)
        request.trim_first_space = (
            prompt.is_chat and not prompt.continued and self._settings.prefix_space
        )
        request.check(self._vocabulary, self._context, self._has_drafters)
        self._constrain(request, prompt, options, guidance)
        return request

    def _constrain(
        self,
        request: _core.Request,
        prompt: Encoded,
        options: Mapping[str, Any],
        guidance: Guidance,
    ) -> None:
        schema = options.get("json_schema")
        calls, ends = self._tokenizer.reply_format.calls, request.end_tokens
        grammar = guidance.grammar if schema is None else self.json_grammar(schema, prompt.is_chat)
        if grammar is not None and (options.get("constraint") or options.get("ignore_eos")):
            other = "ignore_eos" if options.get("ignore_eos") else "constraint"
            raise KapitsaError(f"a schema cannot be combined with {other}")
        constraint: Packed | None = grammar.matcher() if grammar else None
        if self._thinking and prompt.reasoning:
            constraint = self._thinking.before(grammar, prompt.reasoning, guidance.reasoning_tokens)
        if guidance.single_call and ends and grammar is None:  # a grammar sees to it
            parser = ToolCallParser(calls, guidance.single_call)
            constraint = EndAfterCall(
                constraint, parser, prompt.reasoning, self._tokenizer.spellings, ends[0]
            )
        if constraint is not None:
            request.constraint = _core.python_constraint(constraint)

    def json_grammar(self, schema: object, is_chat: bool) -> Grammar:
        opening = self._tokenizer.reply_format.calls.answer_opening
        return json_grammar(self.grammars, schema, opening if is_chat else "")

    def check_options(self, options: Mapping[str, Any]) -> None:
        template_options(options, self._tokenizer)
        self._request(Encoded([0]), options, _UNGUIDED)

    def job(
        self,
        prompt: Encoded,
        options: Mapping[str, Any],
        submitted: float,
        guidance: Guidance = _UNGUIDED,
    ) -> Job:
        with without_forks():
            request = self._request(prompt, options, guidance)
        return Job(request, prompt.reasoning, submitted, time.perf_counter() - submitted)

    def prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> Job:
        submitted = time.perf_counter()
        return self.job(self.encode(prompt, options), options, submitted)
