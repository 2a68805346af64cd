"""The generation loop. C++ runs each round; this decides when, and turns its output into chunks."""

import codecs
import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TypeVar

from kapitsa import _core
from kapitsa._errors import KapitsaError
from kapitsa._kflash import Tree
from kapitsa._reply import Chunk, Logprob, Reply, Round, Stats
from kapitsa.text.reasoning import ReasoningSplitter

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    request: _core.Request
    reasoning_prompt: str | None
    submitted: float
    tokenize_s: float


class Generation:
    """Shares one engine among threads and streams. A step by any of them advances them all."""

    def __init__(
        self, engine: _core.Engine, has_drafters: bool, save_budget: Callable[[bytes], None]
    ) -> None:
        self.engine = engine
        self._has_drafters = has_drafters
        self._save_budget = save_budget
        self._lock = threading.RLock()
        self._inside = False
        self._ended: dict[int, Job] = {}  # sequences that the engine has yet to free
        self._failures: dict[int, Exception] = {}  # raised while another stream was stepping

    def exclusively(self, action: Callable[..., T], *arguments: object) -> T:
        """Every use of the engine or its backend goes through here.

        Ctrl-C can land between a Python context manager and its block, and leave the lock held.
        """
        with self._lock:
            if self._inside:
                raise KapitsaError("an LLM cannot be used from inside one of its own rounds")
            try:
                self._inside = True
                self._free_ended()
                result = action(*arguments)
                self._free_ended()
                return result
            finally:
                self._inside = False

    def stream(self, job: Job) -> Generator[Chunk, None, None]:
        # Holds back the start of a character until its other bytes have come.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        splitter = ReasoningSplitter(job.reasoning_prompt)
        owned: list[int] = []
        try:
            added = self.exclusively(self._add, job, owned)
            while (output := self.exclusively(self._advance, owned[0])).finish_reason is None:
                if output.tokens:
                    yield _chunk(job, output, splitter.feed(decoder.decode(output.text)), None)
            self.exclusively(self._ended.update, {owned[0]: job})
        except BaseException:
            if owned:
                self._abandon(owned[0], job)
            raise
        stats = self._stats(job, output.progress, added)
        last = splitter.feed(decoder.decode(output.text, final=True), final=True)
        yield _chunk(job, output, last, stats)

    def _add(self, job: Job, owned: list[int]) -> float:
        added = time.perf_counter()
        # In one call, so that Ctrl-C cannot come between making the sequence and noting its id.
        owned.extend(map(self.engine.add, [job.request]))
        return added

    def _advance(self, sequence: int) -> _core.Output:
        """Python handles Ctrl-C between steps, when the engine is always in order."""
        if sequence in self._failures:
            raise self._failures.pop(sequence)
        output = self.engine.take(sequence)
        if output.tokens:  # somebody else's step made them
            return output
        try:
            self.engine.step()
        except Exception as error:
            if (culprit := self.engine.last_stepped) == sequence:
                raise
            self._failures[culprit] = error
            self.engine.cancel(culprit)
        return self.engine.take(sequence)

    def _abandon(self, sequence: int, job: Job) -> None:
        """Never waits, since the garbage collector may close a stream at any moment."""
        self._ended[sequence] = job
        if self._lock.acquire(blocking=False):
            try:
                if not self._inside:
                    self.exclusively(self._free_ended)
            finally:
                self._lock.release()

    def _free_ended(self) -> None:
        for sequence in list(self._ended):
            self.engine.cancel(sequence)
            self._failures.pop(sequence, None)
            job = self._ended.pop(sequence)
            if self._has_drafters and job.request.speculate:
                self._save_budget(self.engine.budget.save())

    def _stats(self, job: Job, progress: _core.Progress, added: float) -> Stats:
        ttft_s = added - job.submitted + progress.first_token_ms / 1000
        prefill_s = progress.prefill_ms / 1000
        return Stats(
            prompt_tokens=len(job.request.prompt),
            cached_tokens=0,
            rounds=progress.rounds,
            drafted=progress.drafted,
            accepted=progress.accepted,
            tokenize_s=job.tokenize_s,
            queue_s=max(0.0, ttft_s - job.tokenize_s - prefill_s),
            prefill_s=prefill_s,
            ttft_s=ttft_s,
            decode_s=(progress.last_token_ms - progress.first_token_ms) / 1000,
            draft_s=progress.draft_ms / 1000,
            verify_s=progress.verify_ms / 1000,
            total_s=time.perf_counter() - job.submitted,
            no_speculation=None if progress.drafted else self._why_no_drafts(job.request, progress),
        )

    def _why_no_drafts(self, request: _core.Request, progress: _core.Progress) -> str:
        if not request.speculate:
            return "speculation was turned off"
        if not self._has_drafters:
            return "there is no drafter"
        if request.rows == 1:
            return "the tree was pinned to one row"
        if progress.rounds == 0:
            return "the reply ended with its first token"
        return "the drafters had no guess that was worth a row"


def _chunk(job: Job, output: _core.Output, parts: tuple[str, str], stats: Stats | None) -> Chunk:
    reasoning, text = parts
    tokens = output.tokens
    logprobs = None
    if job.request.logprobs is not None:
        pairs = zip(tokens, output.logprobs, strict=True)
        logprobs = [Logprob(token, entry.logprob, entry.top) for token, entry in pairs]
    rounds = [
        Round(Tree(r.tree.tokens, r.tree.parents), r.draft_probabilities, r.path, r.ms / 1000)
        for r in output.rounds
    ]
    return Chunk(text, reasoning, tokens, logprobs, rounds, output.finish_reason, stats)


def join(stream: Iterable[Chunk]) -> Reply:
    """The reply that a whole stream makes."""
    chunks = list(stream)
    last = chunks[-1]
    assert last.finish_reason is not None
    assert last.stats is not None
    logprobs = [entry for chunk in chunks for entry in chunk.logprobs or ()]
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tokens=[token for chunk in chunks for token in chunk.tokens],
        logprobs=None if last.logprobs is None else logprobs,
        rounds=[item for chunk in chunks for item in chunk.rounds],
        finish_reason=last.finish_reason,
        stats=last.stats,
    )
