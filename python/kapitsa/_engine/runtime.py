"""A loaded model at work. The command line and the server use it, and LLM is its public face."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.cancellation import in_thread
from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.reply.constraint import ModelGrammars
from kapitsa._chat.reply.parser import Event
from kapitsa._engine.budget_store import BudgetStore
from kapitsa._engine.job import Job, join
from kapitsa._engine.reply import Chunk, Logprob, Reply
from kapitsa._engine.request import Preparer, Prompt
from kapitsa._engine.worker import Delivery, Prefilled, Worker, closed_error
from kapitsa._formats.settings import Settings

_ALTERNATIVES = range(_core.MOST_LOGPROBS + 1)


class Runtime:
    def __init__(
        self,
        builder: _core.EngineBuilder,
        settings: Settings,
        grammars: ModelGrammars,
        drafters: Sequence[str],  # their labels
        max_context: int | None,
        cache_bytes: int,
        budget_file: Path | None = None,
        draft_tokenizers: Mapping[int, Tokenizer] | None = None,  # by drafter
        weights_digest: str = "",
        drafter_bytes: int = 0,
    ) -> None:
        self._builder: _core.EngineBuilder | None = builder
        self.settings, self.tokenizer, self.drafters = settings, grammars.tokenizer, drafters
        self.cache_bytes, self.weights_digest = cache_bytes, weights_digest
        self._draft_tokenizers = draft_tokenizers or {}
        engine, budgets = builder.build(max_context, cache_bytes), BudgetStore(budget_file)
        budgets.restore(engine.budget)
        self.context, self._memory_limit = engine.context, engine.memory_limit
        self.weight_bytes = self.model.weight_bytes + drafter_bytes
        weak = weakref.proxy(self)  # so that a reply keeps no model in memory
        token_bytes = cache(lambda token: weak.model.token_bytes(token))
        self.preparer = Preparer(
            self.model.vocabulary,
            token_bytes,
            settings,
            grammars,
            self.context,
            drafters,
            self._draft_tokenizers,
        )

        def on_end(engine: _core.Engine, request: _core.Request, others_run: bool) -> None:
            """Without `self`, or the worker's thread would keep a dropped model in memory."""
            budgets.reply_ended(engine.budget, bool(drafters) and request.speculate, others_run)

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
        self.preparer.grammars.close()

    def share_memory(self, others_weights: int, engines: int) -> None:
        """Keeps its sequences and its prefix cache to an equal part of what other models leave."""
        self.worker.limit_memory(max(0, self._memory_limit - others_weights * 3 // 4) // engines)

    def fresh(self, cache_bytes: int = 0) -> "Runtime":
        """A new engine on the same weights, which knows no earlier prompt and saves nothing. The
        two share a backend, so only one may have a reply in progress."""
        return Runtime(
            self.builder,
            self.settings,
            ModelGrammars(self.tokenizer, self.settings.end_tokens),
            self.drafters,
            self.context,
            cache_bytes,
            draft_tokenizers=self._draft_tokenizers,
        )

    def tokenize(self, prompt: Prompt, options: Mapping[str, Any]) -> list[int]:
        return self.preparer.encode(self.preparer.request(prompt, options), bounded=False).ids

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

    def prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> Job:
        return self.preparer.prepare(self.preparer.request(prompt, options))

    def generate(self, prompt: Prompt, options: Mapping[str, Any]) -> Reply:
        return self.run([self.prepare(prompt, options)])[0]

    def run(self, jobs: Sequence[Job]) -> list[Reply]:
        """Whole replies, in shared passes."""
        inboxes = list(map(_inbox_of, jobs))
        for job in jobs:
            job.streamed = False
        try:
            self.worker.submit(jobs)
            return [join(chunks) for chunks in map(self._chunks, jobs, inboxes)]
        finally:
            for job in jobs:
                self.worker.cancel(job)

    def stream(self, job: Job, lazy: bool = True) -> Generator[Chunk, None, None]:
        """A `lazy` one advances only while it is read, or while others are."""
        inbox, job.lazy = _inbox_of(job), lazy
        try:
            self.worker.submit([job])
            yield from self._chunks(job, inbox)
        finally:
            self.worker.cancel(job)

    def _chunks(self, job: Job, inbox: SimpleQueue[Delivery]) -> Iterator[Chunk]:
        while True:
            while isinstance(output := inbox.get(), Prefilled):
                job.report(output)
            yield (chunk := job.read(output)[0])
            if chunk.finish_reason is not None:
                return
            if job.lazy and inbox.empty():
                self.worker.resume(job)

    def stream_async(
        self, job: Job, lazy: bool = False
    ) -> "contextlib.aclosing[AsyncGenerator[tuple[Chunk, list[Event]], None]]":
        """Leaving it ends the work after the step in progress. `lazy` is as in `stream`."""
        return contextlib.aclosing(self._updates(job, lazy))

    async def _updates(
        self, job: Job, lazy: bool
    ) -> AsyncGenerator[tuple[Chunk, list[Event]], None]:
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        job.deliver, job.lazy = partial(_post, asyncio.get_running_loop(), inbox), lazy
        try:
            self.worker.submit([job])
            while True:
                while isinstance(output := await inbox.get(), Prefilled):
                    job.report(output)
                final = isinstance(output, _core.Output) and output.finish_reason is not None
                read = partial(job.read, output)
                yield await in_thread(read) if final and job.constraint else read()
                if final:
                    return
                await asyncio.sleep(0)  # a reader that is behind must not keep the loop to itself
                if lazy and inbox.empty():
                    self.worker.resume(job)
        finally:
            self.worker.cancel(job)


def _inbox_of(job: Job) -> SimpleQueue[Delivery]:
    inbox: SimpleQueue[Delivery] = SimpleQueue()
    job.deliver = inbox.put
    return inbox


def _post(loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue[Delivery], item: Delivery) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(inbox.put_nowait, item)
