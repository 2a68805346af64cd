"""A loaded model at work. The command line and the server use it, and LLM is its public face."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._engine.budget_store import BudgetStore
from kapitsa._engine.chunks import ChunkMaker, join
from kapitsa._engine.reply import Chunk, Logprob, Reply
from kapitsa._engine.requests import Job, Prompt, Requests
from kapitsa._engine.worker import Delivery, Task, Worker, closed_error
from kapitsa._formats.settings import Settings

_ALTERNATIVES = range(101)


class Runtime:
    def __init__(
        self,
        builder: _core.EngineBuilder,
        settings: Settings,
        tokenizer: Tokenizer,
        drafters: Sequence[str],  # their labels
        max_context: int | None,
        cache_bytes: int,
        budget_file: Path | None = None,
        draft_tokenizers: Mapping[int, Tokenizer] | None = None,  # see draft_prompts.py
        weights_digest: str = "",
    ) -> None:
        self._builder: _core.EngineBuilder | None = builder
        self.settings, self.tokenizer, self.drafters = settings, tokenizer, drafters
        self.cache_bytes, self.weights_digest = cache_bytes, weights_digest
        self._draft_tokenizers = draft_tokenizers or {}
        engine, budgets = builder.build(max_context, cache_bytes), BudgetStore(budget_file)
        budgets.restore(engine.budget)
        self.context = engine.context
        self.requests = Requests(
            self.model, settings, tokenizer, self.context, bool(drafters), self._draft_tokenizers
        )

        def on_end(engine: _core.Engine, request: _core.Request) -> None:
            """Without `self`, or the worker's thread would keep a dropped model in memory."""
            if drafters and request.speculate:
                budgets.save(engine.budget.save())

        self.worker = Worker(engine, on_end)
        weakref.finalize(self, self.worker.stop).atexit = False

    @property
    def builder(self) -> _core.EngineBuilder:
        if (builder := self._builder) is None:
            raise closed_error()
        return builder

    @property
    def model(self) -> _core.Model:
        return self.builder.model

    @property
    def backend(self) -> _core.Backend:
        return self.builder.backend

    def close(self) -> None:
        """Frees the weights and the caches, even if a stream or a traceback still refers to it."""
        self.worker.close()
        self._builder = None

    def fresh(self, cache_bytes: int = 0) -> "Runtime":
        """A new engine on the same weights, which knows no earlier prompt and saves nothing. The
        two share a backend, so only one may have a reply in progress."""
        return Runtime(
            self.builder,
            self.settings,
            self.tokenizer,
            self.drafters,
            self.context,
            cache_bytes,
            draft_tokenizers=self._draft_tokenizers,
        )

    def tokenize(self, prompt: Prompt, options: Mapping[str, Any]) -> list[int]:
        return self.requests.encode(prompt, options, bounded=False).ids

    def detokenize(self, ids: Iterable[int]) -> str:
        """Special tokens appear by name."""
        return self.tokenizer.decode(self._token_ids(ids))

    def score(self, ids: Iterable[int], alternatives: int = 0) -> Iterator[Logprob]:
        """One entry for each id after the first, with the bits that a reply would report.

        The arguments are checked at once. The passes are run as the entries are read, a few dozen
        ids at a time, so dropping the iterator ends the work. Replies advance between them.
        """
        tokens = self._token_ids(ids)
        self.check_length(len(tokens))
        return self._scores(tokens, checks.integer("logprobs", alternatives, _ALTERNATIVES))

    def _scores(self, tokens: list[int], alternatives: int) -> Iterator[Logprob]:
        scorer, done = _core.Scorer(self.model, self.backend, len(tokens) - 1), 0
        while len(chunk := tokens[done : done + scorer.chunk_size() + 1]) > 1:
            entries = self.worker.call(scorer.score, chunk, alternatives)
            for token, entry in zip(chunk[1:], entries, strict=True):
                yield Logprob(token, entry.logprob, entry.top)
            done += len(entries)

    def _token_ids(self, ids: Iterable[int]) -> list[int]:
        known = range(self.model.vocabulary)
        return [checks.integer("each token id", token, known) for token in checks.items("ids", ids)]

    def check_length(self, length: int) -> None:
        """Of an input that is only read, and so may fill the context."""
        if length == 0:
            raise KapitsaError("the input is empty")
        if length > self.context:
            raise KapitsaError(
                f"the input is too long: {length} tokens in a context of {self.context}"
            )

    def generate(self, prompt: Prompt, options: Mapping[str, Any]) -> Reply:
        return self.run([self.requests.prepare(prompt, options)])[0]

    def run(self, jobs: Sequence[Job]) -> list[Reply]:
        """Whole replies, in shared passes."""
        inboxes: list[SimpleQueue[Delivery]] = [SimpleQueue() for _ in jobs]
        tasks = [Task(job.request, inbox.put) for job, inbox in zip(jobs, inboxes, strict=True)]
        try:
            self.worker.submit(tasks)
            return [join(chunks) for chunks in map(self._chunks, jobs, tasks, inboxes)]
        finally:
            for task in tasks:
                self.worker.cancel(task)

    def stream(self, job: Job) -> Generator[Chunk, None, None]:
        """It advances only while it is read, or while others are."""
        inbox: SimpleQueue[Delivery] = SimpleQueue()
        task = Task(job.request, inbox.put, lazy=True)
        try:
            self.worker.submit([task])
            yield from self._chunks(job, task, inbox)
        finally:
            self.worker.cancel(task)

    def _chunks(self, job: Job, task: Task, inbox: SimpleQueue[Delivery]) -> Iterator[Chunk]:
        maker = ChunkMaker(job, task, self.drafters)
        while True:
            yield (chunk := maker.make(inbox.get()))
            if chunk.finish_reason is not None:
                return
            if task.lazy and inbox.empty():
                self.worker.resume(task)

    @contextlib.contextmanager
    def stream_async(self, job: Job, lazy: bool = False) -> Iterator["AsyncStream"]:
        """For a running event loop. Leaving it ends the work after the step in progress. A
        `lazy` one advances as `stream` does."""
        stream = AsyncStream(job, self.drafters, self.worker, lazy)
        try:
            self.worker.submit([stream.task])
            yield stream
        finally:
            self.worker.cancel(stream.task)


class AsyncStream:
    def __init__(self, job: Job, drafters: Sequence[str], worker: Worker, lazy: bool) -> None:
        self._worker = worker
        self._started = False
        self._inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        self.task = Task(job.request, partial(_post, asyncio.get_running_loop(), self._inbox), lazy)
        self._maker = ChunkMaker(job, self.task, drafters)

    async def next_chunk(self) -> Chunk:
        await asyncio.sleep(0)  # a reader that is behind must not keep the event loop to itself
        if self.task.lazy and self._started and self._inbox.empty():
            self._worker.resume(self.task)
        self._started = True
        return self._maker.make(await self._inbox.get())

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while True:
            yield (chunk := await self.next_chunk())
            if chunk.finish_reason is not None:
                return

    def fail(self, error: Exception) -> None:
        """Raised by `next_chunk`, after the chunks that have come already."""
        self._inbox.put_nowait(error)


def _post(loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue[Delivery], item: Delivery) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(inbox.put_nowait, item)
