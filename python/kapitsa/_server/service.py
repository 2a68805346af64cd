"""Runs requests on the model, for the event loop."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from kapitsa import Chunk, _core
from kapitsa._base.errors import SchemaError, notice, one_line
from kapitsa._engine.requests import Job
from kapitsa._engine.runtime import AsyncStream, Runtime
from kapitsa._server.exchange import End, Event, Json, Reasoning, Scores, Served
from kapitsa._server.fields import ApiError
from kapitsa._server.preparer import Preparer
from kapitsa._server.tools import ToolUse
from kapitsa._text.tool_calls import CallFormat, ToolCall, ToolCallParser

_THREADS = 2  # of each pool: one slow request holds up nobody, and many cannot fill the memory

T = TypeVar("T")


def _stopping() -> ApiError:
    return ApiError("the server is shutting down", 503)


class Run:
    """One reply in progress, as events."""

    def __init__(self, stream: AsyncStream, calls: CallFormat | None, tools: ToolUse) -> None:
        self._stream = stream
        self._parser = ToolCallParser(calls, tools.schemas) if calls and tools.tools else None
        self._parallel = tools.parallel
        self._called = False
        self._tokens = 0

    async def next_events(self, patience: float) -> list[Event]:
        """Nothing, if nothing has come after `patience` seconds. The last event is an End."""
        try:
            async with asyncio.timeout(patience):
                chunk = await self._stream.next_chunk()
        except TimeoutError:
            return []
        except ApiError:
            raise
        except SchemaError as error:
            raise ApiError(str(error)) from None
        except Exception as error:
            notice(f"a reply failed: {one_line(error)}", logging.ERROR)
            raise ApiError(f"the reply failed: {one_line(error)}", 500) from None
        return list(self._events(chunk))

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
    def __init__(
        self, runtime: Runtime, name: str, defaults: Mapping[str, Any], max_requests: int
    ) -> None:
        self.served = Served(name, runtime.tokenizer)
        self.context = runtime.context
        self.preparer = Preparer(runtime, defaults)
        self._pools: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(_THREADS, "kapitsa-server")
        )
        self._runtime = runtime
        self._max_requests = max_requests
        self._requests = 0
        self._streams: set[AsyncStream] = set()
        self._stopped = False

    def health(self) -> Json:
        status = "failed" if _core.metal_failed(self._runtime.backend) else "ok"
        cache_bytes = self._runtime.worker.cache_bytes
        return {"status": status, "requests": self._requests, "cache_bytes": cache_bytes}

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if self._requests >= self._max_requests:
            raise ApiError(f"the server has its most of {self._max_requests} requests already", 429)
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def in_thread(self, pool: str, work: Callable[[], T]) -> T:
        """For what would hold up the event loop. Slow work delays only its own pool."""
        return await asyncio.get_running_loop().run_in_executor(self._pools[pool], work)

    @contextmanager
    def running(self, job: Job, tools: ToolUse) -> Iterator[Run]:
        """Leaving it ends the work after the current step."""
        if self._stopped:
            raise _stopping()
        with self._runtime.stream_async(job) as stream:
            self._streams.add(stream)
            try:
                yield Run(stream, self._runtime.tokenizer.reply_format.calls, tools)
            finally:
                self._streams.discard(stream)

    def stop(self) -> None:
        """Ends every reply with an error, and refuses new ones. For the event loop."""
        self._stopped = True
        for stream in self._streams:
            stream.fail(_stopping())

    def close(self) -> None:
        """Without waiting for the pools, since a call into a library cannot be interrupted."""
        for pool in list(self._pools.values()):
            pool.shutdown(wait=False, cancel_futures=True)
