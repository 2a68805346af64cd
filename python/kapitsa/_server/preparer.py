"""From a request to a job for the engine. That takes a while, so the event loop must not do it."""

import time
from collections.abc import Mapping
from typing import Any

from kapitsa import KapitsaError
from kapitsa._base.errors import PromptTooLongError
from kapitsa._engine.requests import Guidance, Job
from kapitsa._engine.runtime import Runtime
from kapitsa._server.exchange import ApiRequest, Json
from kapitsa._server.fields import refuse, too_long
from kapitsa._text.lark import json_grammar
from kapitsa._text.tokenizer import Encoded


class Preparer:
    def __init__(self, runtime: Runtime, defaults: Mapping[str, Any]) -> None:
        """`defaults` are options of LLM.generate, which a request's own replace."""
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

    def encode(self, request: ApiRequest) -> Encoded:
        options: Json = (
            {"template_options": self._template_options(request)} if request.chat else {}
        )
        options["parse_special"] = (self._defaults | request.options).get("parse_special")
        return self._requests.encode(request.prompt, options, request.opening)

    def prepare(self, request: ApiRequest) -> Job:
        submitted = time.perf_counter()
        try:
            encoded = self.encode(request)
        except PromptTooLongError as error:
            raise too_long(error, self._context, "messages" if request.chat else "prompt") from None
        options = {"max_tokens": request.usual_max_tokens} | self._defaults | request.options
        if options.get("speculate") is False:
            options["rows"] = request.options.get("rows")
        if "logprobs" in options:
            _ = self._tokenizer.spellings  # made here, since the event loop must not wait
        return self._requests.job(encoded, options, submitted, self._guidance(request))

    def _template_options(self, request: ApiRequest) -> Json:
        template = self._tokenizer.template
        if template is None:
            raise KapitsaError("the model has no chat template: use /v1/completions")
        usual = (
            {} if request.usual_thinking is None else {"enable_thinking": request.usual_thinking}
        )
        offered = usual | self._variables | request.optional_variables
        options = {name: offered[name] for name in offered.keys() & template.option_names}
        if request.tools.tools:
            if template.reply_format.calls is None or "tools" not in template.option_names:
                refuse(
                    "tools", "need a chat template that shows its model a known way to call them"
                )
            options["tools"] = [tool.for_template() for tool in request.tools.tools]
        return options | request.variables

    def _guidance(self, request: ApiRequest) -> Guidance:
        grammar = None
        if request.tools.tools and (calls := self._tokenizer.reply_format.calls):
            grammar = request.tools.grammar(calls, request.schema)
        elif request.schema is not None:
            grammar = json_grammar(request.schema)
        if grammar is not None and request.opening:
            refuse("messages", "cannot end with the assistant's when a schema or call is demanded")
        single_call = None if request.tools.parallel else request.tools.schemas
        return Guidance(grammar, request.reasoning_tokens, single_call)
