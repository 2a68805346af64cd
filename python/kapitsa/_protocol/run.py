"""A request in progress: from the engine's chunks to the events of each choice."""

import asyncio
import codecs
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

from kapitsa import Chunk, Logprob
from kapitsa._base.errors import SchemaError, notice, one_line
from kapitsa._chat.reply.reasoning import splitter_for
from kapitsa._chat.reply.tool_calls import (
    ArgumentsPiece,
    CallBegun,
    CallDropped,
    ToolCall,
    ToolCallParser,
)
from kapitsa._engine.requests import Job
from kapitsa._engine.runtime import Runtime
from kapitsa._protocol.custom_tools import InputReader
from kapitsa._protocol.endpoint import (
    ApiRequest,
    Echo,
    End,
    Event,
    Reasoning,
    Scores,
    Usage,
)
from kapitsa._protocol.fields import ApiError
from kapitsa._protocol.preparer import Choice

_CHOICES_AT_ONCE = 32  # so that other requests need not wait for all of a long list

InThread = Callable[[str, Callable[[], Any]], Awaitable[Any]]


class _Reader:
    """For one choice."""

    def __init__(self, runtime: Runtime, request: ApiRequest, job: Job) -> None:
        self._runtime, self._request, self._job = runtime, request, job
        calls, tools = runtime.tokenizer.reply_format.calls, request.tools
        self._parser = ToolCallParser(calls, tools.schemas, tools.allows) if tools.tools else None
        self._called = self._dropped = False
        self._input: InputReader | None = None  # of the custom call in progress
        self._tokens = self._reasoning_tokens = 0
        counts = request.counts_reasoning and job.reasoning is not None
        self._splitter = splitter_for(job.reasoning) if counts else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def events(self, chunk: Chunk) -> Iterator[Event]:
        if self._request.prompt_only:
            yield from [End("length", stats=chunk.stats)] if chunk.finish_reason else []
            return
        self._count(chunk.tokens)
        if chunk.logprobs:
            yield Scores(chunk.logprobs)
        if chunk.reasoning:
            yield Reasoning(chunk.reasoning)
        for item in self._items(chunk):
            if self._request.tools.parallel or not self._called:
                yield from self._told(item)
        if chunk.finish_reason is not None:
            request = self._job.request
            full = len(request.prompt) + self._tokens >= self._runtime.context
            yield End(
                chunk.finish_reason,
                self._tokens,
                chunk.stats,
                chunk.stop,
                self._called,
                self._dropped,
                context_full=full and self._tokens != request.max_tokens,
                reasoning_tokens=self._reasoning_tokens,
            )

    def _count(self, tokens: list[int]) -> None:
        """Token by token, so that the count of reasoning does not depend on how rounds fell."""
        for at, token in enumerate(tokens, self._tokens + 1):
            if self._splitter is None:
                break
            text = self._decoder.decode(self._runtime.tokenizer.spellings[token])
            reasoning, answer = self._splitter.feed(text)
            if reasoning:
                self._reasoning_tokens = at
            if answer:
                self._splitter = None
        self._tokens += len(tokens)

    def _items(self, chunk: Chunk) -> Sequence[Event]:
        if self._parser is None:
            return [chunk.text] if chunk.text else []
        cut = chunk.finish_reason == "length" or chunk.stop is not None
        read = self._parser.stream if self._request.stream else self._parser.feed
        return read(chunk.text, chunk.finish_reason is not None, cut)

    def _told(self, item: Event) -> Iterator[Event]:
        custom = self._request.custom_tools
        match item:
            case CallBegun(name) if name in custom:
                self._input = InputReader(name)
            case ArgumentsPiece(text) if self._input:
                yield from self._input.feed(text) if self._request.streams_custom_input else []
            case ToolCall(name):
                told = custom[name].deliver(item) if name in custom else item
                if not isinstance(told, str):
                    self._called, self._input = True, None
                elif self._input:
                    yield from self._drop()
                yield told
            case CallDropped():
                yield from self._drop()
            case _:
                yield item

    def _drop(self) -> Iterator[Event]:
        if self._input is None or self._input.begun:
            self._dropped = True
            yield CallDropped()
        self._input = None


class Run:
    """All of a request's choices. They advance while `work` is awaited."""

    def __init__(
        self,
        runtime: Runtime,
        request: ApiRequest,
        choices: Sequence[Choice],
        usage: Usage,
        in_thread: InThread,
    ) -> None:
        self._runtime, self._request, self._choices = runtime, request, choices
        self._usage, self._in_thread = usage, in_thread
        usage.prompt_tokens = sum(len(choice.ids) for choice in choices[:: request.n])
        self._told: asyncio.Queue[tuple[int, list[Event]] | ApiError] = asyncio.Queue()
        self._room = asyncio.Semaphore(_CHOICES_AT_ONCE)  # for batches of events, in the queue
        self._echoes: dict[int, asyncio.Future[Echo]] = {}  # by prompt
        self._read = [asyncio.Event() for _ in request.prompts]  # by its first choice
        self._over = threading.Event()
        self.unfinished = len(choices)

    async def work(self) -> None:
        waiting = iter(range(len(self._choices)))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in self._choices[:_CHOICES_AT_ONCE]:
                    group.create_task(self._work_on(waiting))
        finally:
            self._over.set()

    def fail(self, error: ApiError) -> None:
        """Raised by `next_events`, after the events that have come already."""
        self._told.put_nowait(error)

    async def next_events(self, patience: float | None) -> tuple[int, list[Event]]:
        """A choice and its events: none, if none have come after `patience` seconds. Each choice's
        last event is an End."""
        try:
            async with asyncio.timeout(patience):
                told = await self._told.get()
        except TimeoutError:
            return 0, []
        if isinstance(told, ApiError):
            raise told
        self._room.release()
        self.unfinished -= isinstance(told[1][-1], End)
        return told

    async def _work_on(self, waiting: Iterator[int]) -> None:
        try:
            for index in waiting:
                await self._make(index, self._choices[index])
        except SchemaError as error:
            self.fail(ApiError(str(error)))
        except Exception as error:
            notice(f"a reply failed: {one_line(error)}", logging.ERROR)
            self.fail(ApiError(f"the reply failed: {one_line(error)}", 500))

    async def _tell(self, index: int, events: list[Event]) -> None:
        if events:
            await self._room.acquire()
            self._told.put_nowait((index, events))

    async def _make(self, index: int, choice: Choice) -> None:
        prompt, rank = divmod(index, self._request.n)
        if choice.echo is not None:
            if prompt not in self._echoes:
                self._echoes[prompt] = asyncio.ensure_future(self._echo(choice, choice.echo))
            await self._tell(index, [await self._echoes[prompt]])
        if choice.job is None:
            return await self._tell(index, [End("length")])
        if rank > 0:  # so that it finds the prompt in the prefix cache
            await self._read[prompt].wait()
        reader = _Reader(self._runtime, self._request, choice.job)
        is_slow = any(tool.field for tool in self._request.custom_tools.values()) or any(
            tool.strict for tool in self._request.tools.tools
        )
        with self._runtime.stream_async(choice.job) as stream:
            async for chunk in stream:
                self._read[prompt].set()
                self._usage.tokens += 0 if self._request.prompt_only else len(chunk.tokens)
                if chunk.stats is not None:
                    self._usage.stats.append(chunk.stats)
                    self._usage.cached_tokens += chunk.stats.cached_tokens if rank == 0 else 0
                read: Callable[[], list[Event]] = partial(list, reader.events(chunk))
                await self._tell(index, await self._in_thread("calls", read) if is_slow else read())
        return None

    async def _echo(self, choice: Choice, text: str) -> Echo:
        def scores() -> list[Logprob]:
            """In one piece, so that the pool's size limits how many prompts hold memory."""
            entries = self._runtime.score(choice.ids, self._request.options["logprobs"])
            return list(itertools.takewhile(lambda _: not self._over.is_set(), entries))

        wanted = "logprobs" in self._request.options
        return Echo(
            text, choice.ids[0], await self._in_thread("scores", scores) if wanted else None
        )
