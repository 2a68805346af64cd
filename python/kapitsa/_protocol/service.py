"""Runs requests on the model, for an event loop. It needs no port: see `Service.answer`."""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from kapitsa import KapitsaError, _core
from kapitsa._base.cancellation import in_thread
from kapitsa._base.errors import notice, one_line
from kapitsa._base.terminal import visible
from kapitsa._engine.runtime import Runtime
from kapitsa._protocol import anthropic as anthropic_api
from kapitsa._protocol import openai_api
from kapitsa._protocol.encoding import encode
from kapitsa._protocol.endpoint import End, Event, Exchange, Json, Served, Usage, id_source
from kapitsa._protocol.fields import ApiError, Tolerance, parse_body, shown
from kapitsa._protocol.openai_chat import Chat
from kapitsa._protocol.openai_completions import Text
from kapitsa._protocol.openai_responses import Responses
from kapitsa._protocol.preparer import Choice, Preparer
from kapitsa._protocol.run import Run

APIS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Text,
    "/v1/responses": Responses,
    "/v1/messages": anthropic_api.Messages,
}

_THREADS = 2  # of each pool: one slow request holds up nobody, and many cannot fill the memory
_MOST_NOTES = 1000

T = TypeVar("T")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KapitsaError):
        return ApiError(str(error))
    return ApiError(f"the server failed: {one_line(error)}", 500)


def error_body(url: str, error: ApiError) -> Json:
    api = anthropic_api if url.startswith("/v1/messages") else openai_api
    body: Json = api.error_body(error)
    return body


def _stopping() -> ApiError:
    return ApiError("the server is shutting down", 503)


@dataclass(frozen=True)
class Prepared:
    url: str
    exchange: Exchange
    choices: list[Choice]


class Service:
    def __init__(
        self,
        runtime: Runtime,
        name: str,
        defaults: Mapping[str, Any],
        max_requests: int,
        strict: bool = False,
    ) -> None:
        self.served = Served(name, runtime.tokenizer)
        self.context = runtime.context
        self.tolerance = Tolerance(strict, self._note_once)
        self.preparer = Preparer(runtime, defaults, self.tolerance)
        self.runtime = runtime
        self._pools: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(_THREADS, "kapitsa-server")
        )
        self._max_requests = max_requests
        self._requests = 0
        self._runs: set[Run] = set()
        self._noted: set[str] = set()
        self._stopped = False

    async def answer(self, url: str, body: bytes, seed: int | None = None) -> bytes:
        """The JSON of the whole reply, whatever `stream` says. `as_api_error` and `error_body` word
        what it raises. Calls that overlap share passes, and cancelling one ends its work.

        `seed` makes the reply repeatable: it serves if the body has none, and gives the ids.
        """
        id_source.set(None if seed is None else random.Random(seed))
        return await self.whole(await self.prepare(url, body, seed), Usage())

    async def prepare(self, url: str, body: bytes, seed: int | None = None) -> Prepared:
        if url not in APIS:
            raise ApiError(f"there is no route {shown(url)}: use {', '.join(APIS)}", 404)

        def work() -> Prepared:
            exchange = APIS[url](self.served, parse_body(body, self.tolerance))
            if seed is not None:
                exchange.request.options.setdefault("seed", seed)
            return Prepared(url, exchange, self.preparer.prepare(exchange.request))

        return await self.in_thread(url, work)

    async def whole(self, prepared: Prepared, usage: Usage) -> bytes:
        prepared.exchange.request.stream = False
        told: list[list[Event]] = [[] for _ in prepared.choices]
        async with self.running(prepared, usage) as run:
            while run.unfinished:
                choice, events = await run.next_events(None)
                told[choice] += events
        choices = [(events, end) for *events, end in told if isinstance(end, End)]
        return await self.in_thread(
            f"replies to {prepared.url}",
            lambda: "".join(encode(prepared.exchange.whole(choices, usage))).encode(),
        )

    @asynccontextmanager
    async def running(self, prepared: Prepared, usage: Usage) -> AsyncIterator[Run]:
        """It counts into `usage`. Leaving it ends the work after the current step."""
        if self._stopped:
            raise _stopping()
        run = Run(self.runtime, prepared.exchange.request, prepared.choices, usage, self.in_thread)
        work = asyncio.ensure_future(run.work())
        self._runs.add(run)
        try:
            yield run
        finally:
            self._runs.discard(run)
            work.cancel()
            await asyncio.wait([work])

    def health(self) -> Json:
        status = "failed" if _core.metal_failed(self.runtime.backend) else "ok"
        cache_bytes = self.runtime.worker.cache_bytes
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
        return await in_thread(work, self._pools[pool])

    def _note_once(self, line: str) -> None:
        if line not in self._noted and len(self._noted) < _MOST_NOTES:
            self._noted.add(line)
            notice(visible(line, keep=""))

    def stop(self) -> None:
        """Ends every reply with an error, and refuses new ones. For the event loop."""
        self._stopped = True
        for run in self._runs:
            run.fail(_stopping())

    def close(self) -> None:
        """Without waiting for the pools, since a call into a library cannot be interrupted."""
        for pool in list(self._pools.values()):
            pool.shutdown(wait=False, cancel_futures=True)
