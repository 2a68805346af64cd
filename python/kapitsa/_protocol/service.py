"""Runs requests on the models, for an event loop. It needs no port: see `Service.answer`."""

import asyncio
import itertools
import logging
import random
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from kapitsa import Chunk, KapitsaError, Logprob, ToolCall, _core
from kapitsa._base.cancellation import in_thread
from kapitsa._base.errors import PromptTooLongError, SchemaError, notice, one_line
from kapitsa._base.forks import without_forks
from kapitsa._base.terminal import visible
from kapitsa._chat.prompt.tokenizer import Encoded
from kapitsa._chat.reply.parser import ArgumentsPiece, CallDropped, Reasoning
from kapitsa._embedding.encoder import Encoder
from kapitsa._engine.job import Job
from kapitsa._engine.proposers import PieceReader
from kapitsa._engine.runtime import Runtime
from kapitsa._protocol import anthropic, embeddings, openai_chat
from kapitsa._protocol.custom_tools import CustomCall, CustomCalls, check_grammars
from kapitsa._protocol.endpoint import (
    Echo,
    End,
    Endpoint,
    Event,
    Proposed,
    Scores,
    Served,
    Usage,
    encode,
    id_source,
)
from kapitsa._protocol.fields import ApiError, Fields, Json, parse_body, shown, too_long
from kapitsa._protocol.llama_infill import LlamaInfill
from kapitsa._protocol.models import Models
from kapitsa._protocol.openai_completions import Text
from kapitsa._protocol.openai_responses import Responses

APIS: dict[str, type[Endpoint]] = {
    "/v1/chat/completions": openai_chat.Chat,
    "/v1/completions": Text,
    "/v1/responses": Responses,
    "/v1/messages": anthropic.Messages,
    "/infill": LlamaInfill,
}
ENCODER_APIS = {
    "/v1/embeddings": ("embed", embeddings.embed),
    "/v1/rerank": ("rerank", embeddings.rerank),
}

_CHOICES_AT_ONCE = _core.MOST_RUNNING  # so that other requests need not wait for all of a long list
_SEED_STEP = 0x9E3779B97F4A7C15  # between choices, so that nearby seeds share none
_THREADS = 2  # of each pool: one slow request holds up nobody, and many cannot fill the memory
_MOST_NOTES = 1000
_PARSED_AT_ONCE = 4096  # bytes, which take less time than handing them to a thread

T = TypeVar("T")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KapitsaError):
        return ApiError(str(error))
    return ApiError(f"the server failed: {one_line(error)}", 500)


def error_body(url: str, error: ApiError) -> Json:
    api = anthropic if url.startswith("/v1/messages") else openai_chat
    body: Json = api.error_body(error)
    return body


def _stopping() -> ApiError:
    return ApiError("the server is shutting down", 503)


class Service:
    def __init__(self, models: Models, max_requests: int, strict: bool = False) -> None:
        self.models, self._log = models, None if strict else self._note_once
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
        if url in ENCODER_APIS:
            return await self._encoded(url, await self.parse(url, body))
        async with self.prepared(url, body, seed, may_stream=False) as run:
            return await self.whole(run)

    async def parse(self, url: str, body: bytes) -> Fields:
        work = partial(parse_body, body, self._log)
        return work() if len(body) < _PARSED_AT_ONCE else await self.in_thread(url, work)

    @asynccontextmanager
    async def language_model(self, name: str | None) -> AsyncIterator[Served]:
        """The one that a request means, which stays in memory until this is left."""
        async with self.models.use(name, "generate") as (own_name, runtime):
            assert isinstance(runtime, Runtime)
            yield Served(own_name, runtime, runtime.preparer.request("", self.models.defaults))

    @asynccontextmanager
    async def prepared(
        self, url: str, body: bytes, seed: int | None = None, may_stream: bool = True
    ) -> AsyncIterator["Run"]:
        if url not in APIS:
            routes = ", ".join(APIS | ENCODER_APIS)
            raise ApiError(f"there is no route {shown(url)}: use {routes}", 404)

        def work() -> Run:
            endpoint = APIS[url](served, fields, seed)
            endpoint.stream &= may_stream
            return Run(self, endpoint)

        fields = await self.parse(url, body)
        async with self.language_model(fields.get("model", str)) as served:
            yield await self.in_thread(url, work)

    async def _encoded(self, url: str, fields: Fields) -> bytes:
        task, answer = ENCODER_APIS[url]
        async with self.models.use(fields.get("model", str), task) as (name, encoder):
            assert isinstance(encoder, Encoder)
            step = partial(next, answer(encoder, name, fields))
            while not self._stopped:
                reply: bytes | None = await self.in_thread(url, step)
                if reply is not None:
                    return reply
        raise _stopping()

    async def whole(self, run: "Run") -> bytes:
        gathered: defaultdict[int, list[Event]] = defaultdict(list)
        async with self.running(run):
            while run.unfinished:
                choice, events = await run.next_events(None)
                gathered[choice] += events
        ordered = (gathered[choice] for choice in sorted(gathered))
        choices = [(events, end) for *events, end in ordered if isinstance(end, End)]
        return await self.in_thread(
            f"replies of {type(run.endpoint).__name__}",
            lambda: "".join(encode(run.endpoint.whole(choices, run.usage))).encode(),
        )

    @asynccontextmanager
    async def running(self, run: "Run") -> AsyncIterator[None]:
        """Leaving it ends the work after the current step."""
        if self._stopped:
            raise _stopping()
        work = asyncio.ensure_future(run.work())
        self._runs.add(run)
        try:
            yield
        finally:
            self._runs.discard(run)
            work.cancel()
            await asyncio.wait([work])

    def health(self) -> Json:
        runtimes = [model for model in self.models.loaded().values() if isinstance(model, Runtime)]
        status = "failed" if any(_core.metal_failed(each.backend) for each in runtimes) else "ok"
        cache_bytes = sum(each.worker.cache_bytes for each in runtimes)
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
        self.models.close()


class Run:
    """All of a request's choices: those of its first prompt, then of its second, and so on. Making
    it takes a while, so the event loop must not. They advance while `work` is awaited."""

    def __init__(self, service: Service, endpoint: Endpoint) -> None:
        self._service, self._runtime, self.endpoint = service, endpoint.served.runtime, endpoint
        self._queue: asyncio.Queue[tuple[int, list[Event]] | ApiError] = asyncio.Queue()
        self._room = asyncio.Semaphore(_CHOICES_AT_ONCE)  # for batches of events, in the queue
        self._echoes: dict[int, asyncio.Future[Echo]] = {}  # by prompt
        self._read = [asyncio.Event() for _ in endpoint.prompts]  # by its first choice
        self._over = threading.Event()
        self._prompts: list[Encoded] = []
        self._jobs: list[Job] = []  # none if the prompts are only scored
        try:
            self._prepare()
        except PromptTooLongError as error:
            overflow = too_long(
                error, self._runtime.context, "messages" if endpoint.is_chat else "prompt"
            )
            if not (endpoint.stream and endpoint.streams_overflow):
                raise overflow from None
            self.fail(overflow)
        self.usage = Usage(prompt_tokens=sum(len(prompt.ids) for prompt in self._prompts))
        self.unfinished = len(self._prompts) * endpoint.n

    def _prepare(self) -> None:
        """The prompts go first, since refusing one is much cheaper than compiling a grammar."""
        endpoint, preparer, submitted = self.endpoint, self._runtime.preparer, time.perf_counter()
        request, seed = endpoint.request, endpoint.request.seed
        scores_only = endpoint.prompt_only and not endpoint.is_chat and request.suffix is None
        encode = preparer.encode_for_scoring if scores_only else preparer.encode
        self._prompts = [encode(replace(request, prompt=prompt)) for prompt in endpoint.prompts]
        with without_forks():
            if endpoint.tools.custom and request.tools.tools:
                check_grammars(endpoint.tools.custom.values())
            if request.logprobs is not None:
                _ = self._runtime.tokenizer.spellings  # made here, since the loop must not wait
        if scores_only:
            preparer.job(request, Encoded([0]))  # which checks the options
            for prompt in self._prompts:
                self._runtime.score(
                    prompt.ids
                )  # which checks it, and runs nothing until it is read
            return
        for prompt, at in itertools.product(self._prompts, range(endpoint.n)):
            own = None if seed is None else (seed + at * _SEED_STEP) % 2**64
            self._jobs.append(preparer.job(replace(request, seed=own), prompt, submitted))

    async def work(self) -> None:
        waiting = iter(range(self.unfinished))
        try:
            if self._jobs and self.endpoint.request.tools.tools and not self.endpoint.prompt_only:
                await self._service.in_thread("grammars", self._compile_calls)
            async with asyncio.TaskGroup() as group:
                for _ in range(min(self.unfinished, _CHOICES_AT_ONCE)):
                    group.create_task(self._work_on(waiting))
        finally:
            # Only a reply that broke off has any.
            self.usage.tokens += sum(job.withheld for job in self._jobs)
            self._over.set()

    def _compile_calls(self) -> None:
        """Or else the engine would when a call opens, while every other reply waits. A failure
        matters only then, and comes again."""
        parser = self._jobs[0].parser
        if parser.calls is not None and parser.answer is None:
            with suppress(Exception), without_forks():
                parser.calls.after_opening()

    def fail(self, error: ApiError) -> None:
        """Raised by `next_events`, after the events that have come already."""
        self._queue.put_nowait(error)

    async def next_events(self, patience: float | None) -> tuple[int, list[Event]]:
        """A choice and its events: none, if none have come after `patience` seconds. Each choice's
        last event is an End."""
        if not self._queue.empty():
            # A backlog needs no waiting, so the loop would get no turn: other requests would stall,
            # and a lost connection would be written to, of which asyncio warns each time.
            await asyncio.sleep(0)
        try:
            async with asyncio.timeout(patience):
                item = await self._queue.get()
        except TimeoutError:
            return 0, []
        if isinstance(item, ApiError):
            raise item
        self._room.release()
        self.unfinished -= isinstance(item[1][-1], End)
        return item

    async def _work_on(self, waiting: Iterator[int]) -> None:
        try:
            for index in waiting:
                await self._make(index)
        except SchemaError as error:
            self.fail(ApiError(str(error)))
        except Exception as error:
            notice(f"a reply failed: {one_line(error)}", logging.ERROR)
            self.fail(ApiError(f"the reply failed: {one_line(error)}", 500))

    async def _put(self, index: int, events: list[Event]) -> None:
        if events:
            await self._room.acquire()
            self._queue.put_nowait((index, events))

    async def _make(self, index: int) -> None:
        endpoint, usage = self.endpoint, self.usage
        prompt, rank = divmod(index, endpoint.n)
        if endpoint.echo:
            if prompt not in self._echoes:
                work = self._service.in_thread("scores", partial(self._echo, prompt))
                self._echoes[prompt] = asyncio.ensure_future(work)
            await self._put(index, [await self._echoes[prompt]])
        if not self._jobs:
            return await self._put(index, [End("length")])
        if rank > 0:  # so that it finds the prompt in the prefix cache
            await self._read[prompt].wait()
        job, end = self._jobs[index], End("stop")
        job.streamed = endpoint.stream
        streams_input, tools = endpoint.stream and endpoint.streams_custom_input, endpoint.tools
        custom = CustomCalls(tools.custom, streams_input) if tools.custom else None
        pieces = PieceReader(self._runtime) if endpoint.request.trace else None
        async with self._runtime.stream_async(job) as stream:
            async for chunk, parsed in stream:
                self._read[prompt].set()
                if chunk.stats is not None:
                    usage.stats.append(chunk.stats)
                    usage.cached_tokens += chunk.stats.cached_tokens if rank == 0 else 0
                if endpoint.prompt_only:
                    await self._put(
                        index, [End("length", stats=chunk.stats)] if chunk.stats else []
                    )
                    continue
                usage.tokens += len(chunk.tokens)
                events: list[Event] = [Scores(chunk.logprobs)] if chunk.logprobs else []
                if custom:
                    read = partial(custom.events, parsed)
                    events += (
                        await self._service.in_thread("calls", read) if chunk.tool_calls else read()
                    )
                else:
                    events += parsed
                if pieces and chunk.tokens:
                    found = pieces.read(chunk.tokens, chunk.rounds, bool(chunk.finish_reason))
                    events.append(Proposed(list(found)))
                end = self._end(end, job, chunk, events)
                await self._put(index, [*_joined(events), *([end] if chunk.finish_reason else [])])
        return None

    def _end(self, before: End, job: Job, chunk: Chunk, events: list[Event]) -> End:
        """As it stands after a chunk. Clients know that the calls of a reply that ends for its
        length may be incomplete."""
        tokens = before.tokens + len(chunk.tokens)
        dropped = before.reason == "length" or CallDropped() in events
        full = chunk.stats and chunk.stats.prompt_tokens + tokens >= self._runtime.context
        return End(
            "length" if dropped else chunk.finish_reason or "stop",
            tokens,
            chunk.stats,
            chunk.stop,
            called=before.called or any(isinstance(e, ToolCall | CustomCall) for e in events),
            context_full=bool(full) and tokens != job.request.max_tokens,
            reasoning_tokens=job.parser.reasoning_tokens,
        )

    def _echo(self, index: int) -> Echo:
        """In one piece, so that the pool's size limits how many prompts hold memory."""
        prompt, ids = self.endpoint.prompts[index], self._prompts[index].ids
        scores: list[Logprob] | None = None
        if (alternatives := self.endpoint.request.logprobs) is not None:
            entries = self._runtime.score(ids, alternatives)
            scores = list(itertools.takewhile(lambda _: not self._over.is_set(), entries))
        return Echo(
            prompt if isinstance(prompt, str) else self._runtime.detokenize(ids), ids[0], scores
        )


def _joined(events: list[Event]) -> Iterator[Event]:
    """So that a round's tokens make one piece of a stream."""
    for kind, run in itertools.groupby(events, type):
        pieces: list[Any] = list(run)
        if kind is str:
            yield "".join(pieces)
        elif kind in (Reasoning, ArgumentsPiece):
            yield replace(pieces[0], text="".join(piece.text for piece in pieces))
        else:
            yield from pieces
