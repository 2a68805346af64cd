"""From the engine's outputs to chunks, and from chunks to a reply."""

import codecs
from collections.abc import Iterable, Sequence

from kapitsa import _core
from kapitsa._chat.reply.reasoning import splitter_for
from kapitsa._engine.kflash import Tree
from kapitsa._engine.reply import Chunk, Logprob, Reply, Round, Stats
from kapitsa._engine.requests import Job
from kapitsa._engine.worker import Delivery, Task

_TESTS_BEFORE_WARNING = 8
_NEAR_ZERO = 0.05


class ChunkMaker:
    """For one reply."""

    def __init__(self, job: Job, task: Task, drafters: Sequence[str]) -> None:
        self._job = job
        self._task = task
        self._drafters = [*drafters, "prediction"] if job.request.prediction else drafters
        # Holds back the start of a character until its other bytes have come.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._splitter = splitter_for(job.reasoning)

    def make(self, output: Delivery) -> Chunk:
        if isinstance(output, BaseException):
            raise output
        final = output.finish_reason is not None
        cut = output.finish_reason == "length" or bool(output.stop)
        reasoning, text = self._splitter.feed(self._decoder.decode(output.text, final), final, cut)
        return Chunk(
            text=text,
            reasoning=reasoning,
            tokens=output.tokens,
            logprobs=None if self._job.request.logprobs is None else _logprobs(output),
            rounds=[round_of(trace, self._drafters) for trace in output.rounds],
            finish_reason=output.finish_reason,
            stats=self._stats(output.progress) if final else None,
            stop=output.stop or None,
        )

    def _stats(self, progress: _core.Progress) -> Stats:
        job, task = self._job, self._task
        ttft_s = task.added - job.submitted + progress.first_token_ms / 1000
        prefill_s = progress.prefill_ms / 1000
        counts = zip(progress.right, progress.tested, strict=True)
        first_choices = dict(zip(self._drafters, counts, strict=False))
        return Stats(
            prompt_tokens=len(job.request.prompt),
            cached_tokens=progress.cached,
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
            total_s=task.delivered - job.submitted,
            no_speculation=None if progress.drafted else self._why_no_drafts(job.request, progress),
            first_choices=first_choices,
            warning=_warning(first_choices),
            accepted_prediction_tokens=progress.prediction_accepted,
            rejected_prediction_tokens=progress.prediction_rejected,
        )

    def _why_no_drafts(self, request: _core.Request, progress: _core.Progress) -> str:
        if not request.speculate:
            return "speculation was turned off"
        if not self._drafters:
            return "there is no drafter"
        if request.rows == 1:
            return "the tree was pinned to one row"
        if progress.rounds == 0:
            return "the reply ended with its first token"
        return "the drafters had no guess that was worth a row"


def round_of(trace: _core.RoundTrace, drafters: Sequence[str]) -> Round:
    return Round(
        tree=Tree(trace.tree.tokens, trace.tree.parents),
        draft_probs=trace.draft_probabilities,
        path=trace.path,
        seconds=trace.ms / 1000,
        calibrated_probs=trace.calibrated,
        proposers=[
            [name for bit, name in enumerate(drafters) if bits >> bit & 1]
            for bits in trace.proposers
        ],
        expected={size.rows: size.expected for size in trace.sizes},
        cost_ms={size.rows: size.cost_ms for size in trace.sizes},
    )


def _warning(first_choices: dict[str, tuple[int, int]]) -> str | None:
    """Only models count: some text just does not repeat, and a prediction may be wrong."""
    failing = [
        f"drafter {name} was right {right} times in {tested}, so its acceptance is near zero"
        for name, (right, tested) in first_choices.items()
        if name not in ("context", "prediction")
        and tested >= _TESTS_BEFORE_WARNING
        and right <= _NEAR_ZERO * tested
    ]
    return "; ".join(failing) or None


def _logprobs(output: _core.Output) -> list[Logprob]:
    pairs = zip(output.tokens, output.logprobs, strict=True)
    return [Logprob(token=token, logprob=entry.logprob, top=entry.top) for token, entry in pairs]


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
        stop=last.stop,
    )
