"""From an order to a job for the engine. That takes a while, so the event loop must not do it."""

import time
from collections.abc import Mapping
from typing import Any

from kapitsa import LLM, KapitsaError
from kapitsa._engine.requests import Job, Shape
from kapitsa._server.exchange import Json, Order
from kapitsa._server.fields import ApiError, refuse
from kapitsa._text.grammar import json_grammar
from kapitsa._text.tokenizer import Encoded


class Preparer:
    def __init__(self, llm: LLM, defaults: Mapping[str, Any]) -> None:
        """`defaults` are options of LLM.generate, which a request's own replace."""
        self._requests = llm._requests
        self._tokenizer = llm._parts.tokenizer
        self._context = llm._parts.context
        self._defaults = dict(defaults)
        self._variables = dict(self._defaults.pop("template_options", {}))
        if "enable_thinking" in self._defaults:
            self._variables["enable_thinking"] = self._defaults.pop("enable_thinking")
        self._requests.check_options(self._defaults)
        if self._variables:
            llm.tokenize([{"role": "user", "content": "."}], template_options=self._variables)

    def encode(self, order: Order) -> Encoded:
        options = {"template_options": self._template_options(order)} if order.chat else {}
        return self._requests.encode(order.prompt, options, order.opening)

    def prepare(self, order: Order) -> Job:
        submitted = time.perf_counter()
        encoded = self.encode(order)
        if len(encoded.ids) >= self._context:
            sizes = f"{len(encoded.ids)} tokens > {self._context - 1} maximum"
            field = "messages" if order.chat else "prompt"
            raise ApiError(f"prompt is too long: {sizes}", 400, field, "context_length_exceeded")
        options = {"max_tokens": order.usual_max_tokens} | self._defaults | order.options
        if options.get("speculate") is False:
            options["rows"] = order.options.get("rows")
        if "logprobs" in options:
            _ = self._tokenizer.spellings  # made here, since the event loop must not wait
        return self._requests.job(encoded, options, submitted, self._shape(order))

    def _template_options(self, order: Order) -> Json:
        template = self._tokenizer.template
        if template is None:
            raise KapitsaError("the model has no chat template: use /v1/completions")
        usual = {} if order.usual_thinking is None else {"enable_thinking": order.usual_thinking}
        wished = usual | self._variables | order.wishes
        options = {name: wished[name] for name in wished.keys() & template.option_names}
        if order.tools.tools:
            if template.tool_form is None or "tools" not in template.option_names:
                refuse("tools", "need a chat template that writes <tool_call>, as Qwen's do")
            options["tools"] = [tool.for_template() for tool in order.tools.tools]
        return options | order.variables

    def _shape(self, order: Order) -> Shape:
        grammar = None
        template = self._tokenizer.template
        if order.tools.tools and template is not None and template.tool_form is not None:
            grammar = order.tools.grammar(template.tool_form, order.schema)
        elif order.schema is not None:
            grammar = json_grammar(order.schema)
        if grammar is not None and order.opening:
            refuse("messages", "cannot end with the assistant's when a schema or call is demanded")
        return Shape(grammar, order.reasoning_tokens)
