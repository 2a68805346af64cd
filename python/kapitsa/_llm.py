"""A loaded model."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from kapitsa import _checks, _core
from kapitsa._budget_store import BudgetStore
from kapitsa._errors import KapitsaError
from kapitsa._generate import Generation, Job
from kapitsa._grammar import Grammars, json_grammar
from kapitsa._kflash import Tree, native_tree
from kapitsa._options import Options, make_request, template_options
from kapitsa._reply import Chunk, Reply
from kapitsa._thinking import Thinking
from kapitsa.formats.settings import Settings
from kapitsa.text.tokenizer import Encoded, Tokenizer

Prompt = str | Iterable[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Parts:
    """What `load` prepares. Any number of engines can be made from it, to run one at a time."""

    model: _core.Model
    settings: Settings
    tokenizer: Tokenizer
    backend: _core.Backend
    drafters: list[tuple[str, Callable[[], _core.Drafter]]]  # a label and a maker for each
    context: int
    room_bytes: int  # for all running sequences
    cache_bytes: int


@dataclass(frozen=True)
class Shape:
    """What the server can ask of a reply, beyond the public options."""

    grammar: str | None = None  # for the answer, in llguidance's Lark
    reasoning_tokens: int | None = None  # the most


_ANY_SHAPE = Shape()


class LLM:
    """A model with its drafters, made by `kapitsa.load`. It may be used from several threads.

    A prompt is a list of messages, which goes through the model's chat template, or a string or a
    list of token ids, which the model continues as it is.
    """

    def __init__(self, parts: Parts, budgets: BudgetStore) -> None:
        self._parts = parts
        self._grammars = Grammars(parts.tokenizer, parts.settings.end_tokens)
        self._thinking = Thinking(parts.tokenizer, parts.settings.end_tokens)
        drafters = [make() for _, make in parts.drafters]
        engine = _core.Engine(parts.model, parts.backend, drafters, parts.context)
        engine.set_room(parts.room_bytes)
        engine.set_cache_capacity(parts.cache_bytes)
        budgets.restore(engine.budget)
        self._generation = Generation(engine, [label for label, _ in parts.drafters], budgets.save)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """The whole reply. Its text is the same with speculation on or off."""
        return self._generation.run([self._prepare(prompt, options)])[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """The reply as it is made. Closing or dropping the stream cancels the rest."""
        return self._generation.stream(self._prepare(prompt, options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """A reply for each prompt, made in shared passes. All are checked before any starts."""
        shared = {
            name: list(value) if isinstance(value, Iterator) else value
            for name, value in options.items()
        }
        self._check_options(shared)  # so that a bad option is not blamed on a prompt
        if shared.get("constraint") is not None:
            raise KapitsaError("a constraint follows one reply, so a batch cannot share it")
        jobs = []
        for index, prompt in enumerate(_checks.items("prompts", prompts)):
            try:
                jobs.append(self._prepare(prompt, shared))
            except KapitsaError as error:
                raise KapitsaError(f"prompts[{index}]: {error}") from None
        return self._generation.run(jobs)

    def logits(self, ids: Iterable[int], tree: Tree | None = None) -> NDArray[np.float32]:
        """The logits after each id or, given a tree whose row 0 follows the ids, after each row."""
        tokens = _checks.integers("ids", ids)
        branches = None if tree is None else native_tree(tree)
        length = len(tokens) + (0 if branches is None else 1 + max(branches.depths))
        if length == 0:
            raise KapitsaError("ids is empty")
        if length > self._parts.context:
            raise KapitsaError(
                f"the input is too long: {length} tokens in a context of {self._parts.context}"
            )

        scorer = _core.Scorer(self._parts.model, self._parts.backend)
        rows = len(tokens) if branches is None else 0
        logits = np.empty((rows, self._parts.model.vocabulary), np.float32)
        done = 0
        exclusively = self._generation.shared.exclusively
        while piece := tokens[done : done + scorer.pace()]:
            if branches is None:
                logits[done : done + len(piece)] = exclusively(scorer.read, piece, len(piece))
            else:
                exclusively(scorer.read, piece, 0)
            done += len(piece)
        return logits if branches is None else exclusively(scorer.branch, branches)

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The ids that `generate` would give the model for this prompt and these options."""
        return self._encode(prompt, options).ids

    def _encode(self, prompt: object, options: Mapping[str, Any], opening: str = "") -> Encoded:
        tokenizer = self._parts.tokenizer
        passed = template_options(options, tokenizer)
        if isinstance(prompt, str):
            ids = tokenizer.encode(_checks.text("the prompt", prompt))
        elif not _checks.is_list(prompt):
            raise _checks.wrong_type("the prompt", "a string, messages or token ids", prompt)
        elif (items := _checks.items("the prompt", prompt)) and isinstance(items[0], Mapping):
            return tokenizer.encode_chat(items, passed, opening)
        else:
            ids = [_checks.integer("a token id in the prompt", item) for item in items]
        for name in passed:
            raise KapitsaError(f"{name} is for the chat template, which only messages go through")
        return Encoded(ids)

    def _request(
        self, prompt: Encoded, options: Mapping[str, Any], shape: Shape = _ANY_SHAPE
    ) -> _core.Request:
        parts = self._parts
        request = make_request(options, parts.settings, parts.tokenizer)
        request.prompt = prompt.ids
        request.boundaries = parts.tokenizer.turn_boundaries(prompt)
        request.trim_first_space = prompt.is_chat and parts.settings.prefix_space
        request.check(parts.model.vocabulary, parts.context, bool(parts.drafters))
        self._constrain(request, prompt, options, shape)
        return request

    def _constrain(
        self, request: _core.Request, prompt: Encoded, options: Mapping[str, Any], shape: Shape
    ) -> None:
        schema = options.get("json_schema")
        grammar = shape.grammar if schema is None else json_grammar(schema)
        if grammar is not None and (options.get("constraint") or options.get("ignore_eos")):
            other = "ignore_eos" if options.get("ignore_eos") else "constraint"
            raise KapitsaError(f"a schema cannot be combined with {other}")
        answer = None if grammar is None else self._grammars.start(grammar)
        constraint = self._thinking.before(answer, prompt.reasoning_prompt, shape.reasoning_tokens)
        if constraint is not None:
            request.constraint = _core.python_constraint(constraint)

    def _check_options(self, options: Mapping[str, Any]) -> None:
        template_options(options, self._parts.tokenizer)
        self._request(Encoded([0]), options)

    def _prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> Job:
        submitted = time.perf_counter()
        encoded = self._encode(prompt, options)
        request = self._request(encoded, options)
        return Job(request, encoded.reasoning_prompt, submitted, time.perf_counter() - submitted)
