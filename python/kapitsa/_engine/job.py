"""A request that is ready for the engine, and the chunks that its outputs make."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kapitsa import _core
from kapitsa._base.errors import notice
from kapitsa._base.forks import without_forks
from kapitsa._chat.reply.constraint import ReplyConstraint
from kapitsa._chat.reply.parser import Event, Reasoning, ReplyParser
from kapitsa._chat.tools import ToolCall
from kapitsa._engine.kflash import Tree
from kapitsa._engine.prompt_progress import OnProgress, PromptProgress
from kapitsa._engine.reply import Chunk, Logprob, Reply, Round, Stats
from kapitsa._engine.worker import Prefilled, Task

_TESTS_BEFORE_WARNING = 8
_NEAR_ZERO = 0.05


class Job(Task):
    """It is run once. With a constraint, the worker's thread has fed each token to the parser by
    the time that it arrives here."""

    def __init__(
        self,
        request: _core.Request,
        parser: ReplyParser,
        constraint: ReplyConstraint | None,
        token_bytes: Callable[[int], bytes],
        drafters: Sequence[str],
        submitted: float,
    ) -> None:
        super().__init__(request)
        self.parser, self.constraint, self._token_bytes = parser, constraint, token_bytes
        self.explains_silence = False  # of a chat model that was given plain text
        self._drafters = [*drafters, "prediction"] if request.prediction else drafters
        self._submitted, self._tokenize_s = submitted, time.perf_counter() - submitted
        self._has_logprobs, self._trims_space = (
            request.logprobs is not None,
            request.trim_first_space,
        )
        self._waiting: deque[int] = deque()  # tokens whose text may be the start of a stop string
        self._text = b""  # what the engine has released of theirs
        self._tokens = 0  # before them
        self._ids: random.Random | None = None
        self._progress: PromptProgress | None = None

    def report_to(self, callback: OnProgress) -> None:
        self._progress, self.prefilled = PromptProgress(callback, len(self.request.prompt)), 0

    def report(self, now: Prefilled) -> None:
        if self._progress is not None:
            self._progress.advance(now)

    def read(self, output: _core.Output | BaseException) -> tuple[Chunk, list[Event]]:
        """The last output of a reply with tools may take a while."""
        if isinstance(output, BaseException):
            raise output
        if (progress := self._progress) is not None:
            self._progress = None
            progress.finish()
        with without_forks():
            events = self._events(output)
        final = output.finish_reason is not None
        chunk = Chunk(
            text="".join(event for event in events if isinstance(event, str)),
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            tokens=output.tokens,
            logprobs=_logprobs(output) if self._has_logprobs else None,
            rounds=[round_of(trace, self._drafters) for trace in output.rounds],
            finish_reason="length" if final and self.parser.cut_short else output.finish_reason,
            stats=self._stats(output.progress) if final else None,
            stop=output.stop or None,
            tool_calls=[self._with_id(event) for event in events if isinstance(event, ToolCall)],
        )
        self.explains_silence &= not chunk.text.strip()
        if self.explains_silence and chunk.finish_reason == "stop" and not chunk.stop:
            notice(
                "the reply is empty: a string is continued as it is, and this chat model took it "
                'to be complete. To ask a question, pass [{"role": "user", "content": TEXT}]'
            )
        return chunk, events

    def _events(self, output: _core.Output) -> list[Event]:
        """Of the tokens whose text the engine has released."""
        self._waiting += output.tokens
        events, text, at = [], self._text + output.text, 0
        while self._waiting:
            spelling = self._token_bytes(self._waiting[0])
            size = len(spelling) - (self._trims_space and spelling.startswith(b" "))
            if at + size > len(text):
                break
            token, fed = self._waiting.popleft(), self.constraint
            events += fed.events.popleft() if fed else self.parser.feed(token)
            self._trims_space &= not spelling
            self._tokens, at = self._tokens + 1, at + size
        self._text = text[at:]
        if output.finish_reason is None:
            return events
        if len(self.parser.tokens) > self._tokens:  # it has read what a stop string now takes back
            tokens, self.parser = self.parser.tokens[: self._tokens], self.parser.fresh()
            for token in tokens:
                self.parser.feed(token)
        cut = output.finish_reason == "length" or bool(output.stop)
        return events + self.parser.finish(self._text, cut)

    def _with_id(self, call: ToolCall) -> ToolCall:
        """A seed and a prompt give the same ids every time."""
        self._ids = self._ids or random.Random(
            f"{self.request.sampling.seed} {self.request.prompt}"
        )
        return replace(call, id=f"call_{self._ids.randbytes(12).hex()}")

    def _stats(self, progress: _core.Progress) -> Stats:
        ttft_s = self.added - self._submitted + progress.first_token_ms / 1000
        prefill_s = progress.prefill_ms / 1000
        counts = zip(progress.right, progress.tested, strict=True)
        first_choices = dict(zip(self._drafters, counts, strict=False))
        return Stats(
            prompt_tokens=len(self.request.prompt),
            cached_tokens=progress.cached,
            rounds=progress.rounds,
            drafted=progress.drafted,
            accepted=progress.accepted,
            tokenize_s=self._tokenize_s,
            queue_s=max(0.0, ttft_s - self._tokenize_s - prefill_s),
            prefill_s=prefill_s,
            ttft_s=ttft_s,
            decode_s=(progress.last_token_ms - progress.first_token_ms) / 1000,
            draft_s=progress.draft_ms / 1000,
            verify_s=progress.verify_ms / 1000,
            total_s=self.delivered - self._submitted,
            no_speculation=None
            if progress.drafted
            else self._why_no_drafts(self.request, progress),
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
            or ["grammar"] * bool(row)
            for row, bits in enumerate(trace.proposers)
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
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
    )
