"""Runs orders on the model. One thread steps the engine, and the event loop gets its outputs."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from kapitsa import LLM, Chunk, KapitsaError, _core
from kapitsa._errors import one_line
from kapitsa._generate import Generation, Job
from kapitsa._grammar import json_grammar
from kapitsa._llm import Shape
from kapitsa._sharing import Delivery, Ticket
from kapitsa.server.exchange import End, Event, Json, Order, Reasoning, Scores, Served
from kapitsa.server.fields import ApiError, refuse
from kapitsa.server.tools import ToolUse
from kapitsa.text.tokenizer import Encoded
from kapitsa.text.tool_calls import ToolCall, ToolCallParser

_PREPARING_THREADS = 2  # so that one huge prompt holds up nobody, and many cannot fill the memory

Inbox = asyncio.Queue[Delivery]


def _stopping() -> ApiError:
    return ApiError("the server is shutting down", 503)


class Run:
    """One reply in progress, as the event loop sees it."""

    def __init__(
        self,
        generation: Generation,
        job: Job,
        tools: ToolUse,
        post: Callable[[Inbox, Delivery], None],
    ) -> None:
        self._inbox: Inbox = asyncio.Queue()
        self.ticket = Ticket(job.request, partial(post, self._inbox))
        self._read = generation.reader(job, self.ticket)
        self._parser = ToolCallParser(tools.schemas) if tools.tools else None
        self._parallel = tools.parallel
        self._called = False
        self._tokens = 0

    async def next_events(self, patience: float) -> list[Event]:
        """Nothing, if nothing has come after `patience` seconds. The last event is an End."""
        try:
            async with asyncio.timeout(patience):
                item = await self._inbox.get()
        except TimeoutError:
            return []
        if isinstance(item, ApiError):
            raise item
        if isinstance(item, BaseException):
            logging.getLogger("kapitsa").error("kapitsa: a reply failed: %s", one_line(item))
            raise ApiError(f"the reply failed: {one_line(item)}", 500)
        return list(self._events(self._read(item)))

    def _events(self, chunk: Chunk) -> Iterator[Event]:
        self._tokens += len(chunk.tokens)
        if chunk.logprobs:
            yield Scores(chunk.logprobs)
        if chunk.reasoning:
            yield Reasoning(chunk.reasoning)
        items: list[str | ToolCall] = [chunk.text] if chunk.text else []
        if self._parser is not None:
            cut = chunk.finish_reason == "length" or chunk.stop is not None
            items = self._parser.feed(chunk.text, chunk.finish_reason is not None, cut)
        for item in items:
            if self._parallel or not self._called:
                self._called = self._called or isinstance(item, ToolCall)
                yield item
        if chunk.finish_reason is not None and chunk.stats is not None:
            yield End(chunk.finish_reason, chunk.stop, self._called, self._tokens, chunk.stats)


class Service:
    def __init__(self, llm: LLM, name: str, defaults: Mapping[str, Any], max_requests: int) -> None:
        """`defaults` are options of LLM.generate, which a request's own replace."""
        self.served = Served(name, llm._parts.tokenizer)
        self.context = llm._parts.context
        self.preparing = ThreadPoolExecutor(_PREPARING_THREADS, "kapitsa-prepare")
        self._llm = llm
        self._shared = llm._generation.shared
        self._defaults = dict(defaults)
        self._variables = dict(self._defaults.pop("template_options", {}))
        if "enable_thinking" in self._defaults:
            self._variables["enable_thinking"] = self._defaults.pop("enable_thinking")
        llm._check_options(self._defaults)
        if self._variables:
            llm.tokenize([{"role": "user", "content": "."}], template_options=self._variables)

        self._max_requests = max_requests
        self._requests = 0
        self._runs: set[Run] = set()
        self._outbox: deque[tuple[Inbox, Delivery]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._cache_bytes = 0
        self._stopped = False
        self._wake = threading.Event()
        self._driver = threading.Thread(target=self._drive, name="kapitsa-engine", daemon=True)
        self._driver.start()

    def health(self) -> Json:
        status = "failed" if _core.metal_failed(self._llm._parts.backend) else "ok"
        return {"status": status, "requests": self._requests, "cache_bytes": self._cache_bytes}

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if self._requests >= self._max_requests:
            raise ApiError(f"the server has its most of {self._max_requests} requests already", 429)
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def encode(self, order: Order) -> Encoded:
        """This and `prepare` take a while, and belong in `preparing`."""
        options = {"template_options": self._template_options(order)} if order.chat else {}
        return self._llm._encode(order.prompt, options, order.opening)

    def prepare(self, order: Order) -> Job:
        submitted = time.perf_counter()
        encoded = self.encode(order)
        if len(encoded.ids) >= self.context:
            sizes = f"{len(encoded.ids)} tokens > {self.context - 1} maximum"
            field = "messages" if order.chat else "prompt"
            raise ApiError(f"prompt is too long: {sizes}", 400, field, "context_length_exceeded")
        options = {"max_tokens": order.usual_max_tokens} | self._defaults | order.options
        if options.get("speculate") is False:
            options["rows"] = order.options.get("rows")
        request = self._llm._request(encoded, options, self._shape(order))
        if "logprobs" in options:
            _ = self.served.tokenizer.spellings  # made here, since the event loop must not wait
        return Job(request, encoded.reasoning_prompt, submitted, time.perf_counter() - submitted)

    def _template_options(self, order: Order) -> Json:
        template = self.served.tokenizer.template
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
        template = self.served.tokenizer.template
        if order.tools.tools and template is not None and template.tool_form is not None:
            grammar = order.tools.grammar(template.tool_form, order.schema)
        elif order.schema is not None:
            grammar = json_grammar(order.schema)
        if grammar is not None and order.opening:
            refuse("messages", "cannot end with the assistant's when a schema or call is demanded")
        return Shape(grammar, order.reasoning_tokens)

    @contextmanager
    def running(self, job: Job, tools: ToolUse) -> Iterator[Run]:
        """Leaving it ends the work after the current step."""
        if self._stopped:
            raise _stopping()
        self._loop = asyncio.get_running_loop()
        run = Run(self._llm._generation, job, tools, self._post)
        self._runs.add(run)
        try:
            self._shared.open(run.ticket)
            self._wake.set()
            yield run
        finally:
            self._runs.discard(run)
            self._shared.close(run.ticket)
            self._wake.set()

    def _drive(self) -> None:
        while self._wake.wait() and not self._stopped:
            self._wake.clear()
            try:
                if self._shared.advance():
                    self._wake.set()
                self._cache_bytes = self._shared.engine.cache_bytes
            except Exception as error:  # no one sequence is to blame
                self._end_all(error)
            self._wake_loop()

    def _post(self, inbox: Inbox, item: Delivery) -> None:
        self._outbox.append((inbox, item))

    def _wake_loop(self) -> None:
        """Once a step, and last, so that the loop works during the next pass and not before it."""
        if self._outbox and self._loop is not None:
            self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        while self._outbox:
            inbox, item = self._outbox.popleft()
            inbox.put_nowait(item)

    def _end_all(self, error: Exception) -> None:
        for run in list(self._runs):
            run.ticket.deliver(error)

    def stop(self) -> None:
        """Ends every reply with an error, and refuses new ones. For the event loop."""
        self._stopped = True
        self._wake.set()
        self._end_all(_stopping())
        self._wake_loop()

    def close(self) -> None:
        self.stop()
        self._driver.join()
        self.preparing.shutdown(cancel_futures=True)
