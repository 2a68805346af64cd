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
    list of token ids, which the model continues as it is. A message's content is a string or a list
    of text parts, and the arguments of its tool calls are a dict or a JSON string. The options are
    described at `generate`.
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
        """The whole reply. Its text is the same with speculation on or off.

        An option of None is the same as leaving it out. The defaults for sampling and `max_tokens`
        come from the model's generation_config.json, whose temperature counts only with do_sample.

        Sampling:
            temperature: 0 is greedy, which is the default if the model has none.
            top_k, top_p, min_p: Filters, applied in this order after the temperature; 0, 1 and 0
                are off. Turning one on makes a greedy model's default temperature 1.
            seed: From 0 to 2^64 - 1; random by default.
            repetition_penalty: For each token in the prompt or the reply, divides a positive logit
                and multiplies a negative one; 1 is off.
            presence_penalty: Subtracted once from the logit of each token in the reply.
            frequency_penalty: Subtracted for each time that the token is in the reply.
            logit_bias: From token ids to numbers between -100 and 100, which are added to their
                logits before the penalties. In practice -100 bans a token. The model's
                suppress_tokens have -100 unless they are named here.

        Stopping:
            max_tokens: At least 1, for reasoning and answer together; by default, the reply may
                run to the end of the context.
            min_tokens: No end token is chosen, and no stop string starts, within this many tokens,
                unless a schema or a constraint allows nothing else.
            stop: A string or a list of them, which also apply to the reasoning. One that starts
                with a special token's name stops at that token.
            stop_token_ids: Further end tokens. Like the model's own, they add no text.
            ignore_eos: Go on past the model's own end tokens.

        The form of the answer:
            json_schema: A dict or a pydantic class that the answer must fit; {"type": "object"}
                allows any object. A bounded number stays within 2^63 - 1024 of zero.
            tools: For messages, what the model may call: functions, or dicts with "name",
                "description", "parameters" and "strict", alone or under the key "function". A
                function's arguments are described by an "Args:" section or by Annotated[int,
                "text"], and those that a functools.partial has bound are not offered.
            tool_choice: "auto", which is the default, "none", "required" or a tool's name.
            parallel_tool_calls: False ends the reply with its first call.
            constraint: A Constraint, for one reply, so `generate_batch` does not take it.

        The chat template, for messages:
            enable_thinking: Whether a reasoning model thinks first; by default, the template's
                choice.
            template_options: A dict of the template's other variables, which also work as keywords.
                One that the template does not read is an error.
            parse_special: Read the name of a special token in a message as that token.

        Speculation:
            speculate: False is plain decoding.
            prediction: A text that the reply is likely to resemble. It only adds speed.
            rows: Pins the tree's size, from 1 to 64, in place of the budget's choice. A tree is
                smaller only if the drafters run out of guesses.
            chain: Draft without branches.
            accept: "match", which is the default, or "ratio", which samples a chain from the
                drafter and keeps each token with probability min(1, p/q). That keeps the
                distribution, but not the text of a seed.

        The caches:
            cache_salt: A text of up to 4,096 bytes. Only requests with the same one, or with none,
                share what was read.
            cache_prompt: With False, the request takes nothing from the caches and leaves nothing.

        Reports:
            logprobs: Report each token's logprob, with this many alternatives, from 0 to 100.
            trace: Keep each round in the reply.
            on_progress: A function of (done, total, seconds_left). It is called on the caller's
                thread or event loop after each chunk of the prompt, and last with done == total.
                Cached tokens count as done. If it raises, the request ends with that error.
                `generate_batch` reports on its prompts one after another.
        """
        return self._runtime.generate(prompt, options)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """The reply as it is made. Closing or dropping the stream cancels the rest."""
        return self._runtime.stream(self._runtime.prepare(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """`generate` for asyncio. Cancelling the task ends the work after the pass in progress."""
        job = await in_thread(lambda: self._runtime.prepare(prompt, options))
        job.streamed = False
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
