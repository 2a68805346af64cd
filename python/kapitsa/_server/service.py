"""Runs orders on the model. One thread steps the engine, and the event loop gets its outputs."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from kapitsa import LLM, Chunk, _core
from kapitsa._base.errors import one_line
from kapitsa._engine.chunks import Generation
from kapitsa._engine.requests import Job
from kapitsa._engine.worker import Delivery, Ticket
from kapitsa._server.exchange import End, Event, Json, Reasoning, Scores, Served
from kapitsa._server.fields import ApiError
from kapitsa._server.preparer import Preparer
from kapitsa._server.tools import ToolUse
from kapitsa._text.tool_calls import ToolCall, ToolCallParser

_PREPARING_THREADS = 2  # so that one huge prompt holds up nobody, and many cannot fill the memory

T = TypeVar("T")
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
        self.served = Served(name, llm._parts.tokenizer)
        self.context = llm._parts.context
        self.preparer = Preparer(llm, defaults)
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "kapitsa-prepare")
        self._llm = llm
        self._shared = llm._generation.shared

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

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For reading a body, and for `preparer`."""
        return await asyncio.get_running_loop().run_in_executor(self._preparing, work)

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
        self._preparing.shutdown(cancel_futures=True)
