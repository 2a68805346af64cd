"""A loaded model."""

from collections.abc import AsyncGenerator, Generator, Iterable
from dataclasses import replace
from typing import Self, Unpack

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.cancellation import in_thread
from kapitsa._base.errors import KapitsaError
from kapitsa._engine.job import join
from kapitsa._engine.kflash import Tree, native_tree
from kapitsa._engine.reply import Chunk, Reply
from kapitsa._engine.request import Options, Prompt
from kapitsa._engine.runtime import Runtime
from kapitsa._engine.worker import closed_error


class LLM:
    """A model with its drafters, made by `kapitsa.load`. It may be used from several threads.

    A prompt is a list of messages, which goes through the model's chat template, or a string or a
    list of token ids, which the model continues as it is.
    """

    def __init__(self, runtime: Runtime) -> None:
        """Private: use `kapitsa.load`."""
        self._open_runtime: Runtime | None = runtime

    @property
    def _runtime(self) -> Runtime:
        if (runtime := self._open_runtime) is None:
            raise closed_error()
        return runtime

    def close(self) -> None:
        """Frees the model's memory. Replies in progress and later calls raise KapitsaError."""
        if (runtime := self._open_runtime) is not None:
            runtime.close()
            self._open_runtime = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """The whole reply. Its text is the same with speculation on or off."""
        return self._runtime.generate(prompt, options)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """The reply as it is made. Closing or dropping the stream cancels the rest."""
        return self._runtime.stream(self._runtime.prepare(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """`generate` for asyncio. Cancelling the task ends the work after the pass in progress."""
        job = await in_thread(lambda: self._runtime.prepare(prompt, options))
        async with self._runtime.stream_async(job) as stream:
            return join([chunk async for chunk, _ in stream])

    async def astream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. The prompt and the options are checked when it is first read."""
        job = await in_thread(lambda: self._runtime.prepare(prompt, options))
        async with self._runtime.stream_async(job, lazy=True) as stream:
            async for chunk, _ in stream:
                yield chunk

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """A reply for each prompt, made in shared passes. All are checked before any starts."""
        preparer = self._runtime.preparer
        shared = preparer.checked(options)  # first, so that a bad option is not blamed on a prompt
        jobs = []
        for index, prompt in enumerate(checks.items("prompts", prompts)):
            try:
                jobs.append(preparer.prepare(replace(shared, prompt=prompt)))
            except KapitsaError as error:
                raise KapitsaError(f"prompts[{index}]: {error}") from None
        return self._runtime.run(jobs)

    def logits(self, ids: Iterable[int], tree: Tree | None = None) -> NDArray[np.float32]:
        """The logits after each id or, given a tree whose row 0 follows the ids, after each row."""
        tokens = checks.integers("ids", ids)
        branches = None if tree is None else native_tree(tree)
        if not tokens and branches is None:
            raise KapitsaError("ids is empty")
        length = len(tokens) + (0 if branches is None else 1 + max(branches.depths))
        self._runtime.check_length(length)

        scorer = _core.Scorer(self._runtime.model, self._runtime.backend, length)
        rows = len(tokens) if branches is None else 0
        logits = np.empty((rows, self._runtime.model.vocabulary), np.float32)
        done = 0
        on_worker = self._runtime.worker.call
        while chunk := tokens[done : done + scorer.chunk_size()]:
            if branches is None:
                logits[done : done + len(chunk)] = on_worker(scorer.read, chunk, len(chunk))
            else:
                on_worker(scorer.read, chunk, 0)
            done += len(chunk)
        return logits if branches is None else on_worker(scorer.branch, branches)

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The ids that `generate` would give the model for this prompt and these options."""
        return self._runtime.tokenize(prompt, options)

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of these ids, with special tokens by name."""
        return self._runtime.detokenize(ids)

    def score(self, prompt: Prompt, **options: Unpack[Options]) -> list[float]:
        """The logprob of each of the prompt's tokens after the first. The options are for the chat
        template, as in `tokenize`."""
        preparer = self._runtime.preparer
        ids = preparer.encode_for_scoring(preparer.request(prompt, options)).ids
        return [entry.logprob for entry in self._runtime.score(ids)]
