"""From a model's name to an LLM."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kapitsa import _checks, _core
from kapitsa._budget_store import BudgetStore
from kapitsa._device import open_backend
from kapitsa._drafter import Drafter, Session
from kapitsa._errors import KapitsaError, notice, one_line
from kapitsa._llm import LLM, Parts
from kapitsa.formats.loader import LoadedModel, load_model
from kapitsa.models.pairs import known_drafter

Source = str | os.PathLike[str]
Draft = Source | Drafter | Sequence[Source | Drafter]

QUANTIZATIONS = ("auto", "none", "q8", "q4")


def load(
    model: Source,
    draft: Draft = "auto",
    quantize: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    max_context: int | None = None,
) -> LLM:
    """Loads a model. The first time, that downloads and converts it.

    Args:
        model: A Hugging Face hub id, a folder of safetensors, a GGUF file, "hub/id:quant" for one
            on the hub, or a native file.
        draft: "auto", "none", "context", a smaller model with the same vocabulary, a Drafter, or a
            list of them. "auto" is "context" plus the model's known partner, if it has one.
        quantize: "none", "q8" or "q4". "auto" is "q8", and leaves quantised weights and
            native files as they are.
        device: "auto" or "cpu".
        threads: By default, the physical cores that the process may use.
        max_context: The most tokens in a prompt and its reply; by default, the model's limit.
    """
    name = _source("model", model)
    quantize = _checks.choice("quantize", quantize, QUANTIZATIONS)
    wanted = _wanted_drafters(draft)
    if max_context is not None:
        max_context = _checks.integer("max_context", max_context)
    backend = open_backend(device, threads)

    try:
        target = load_model(name, quantize, backend)
    except KapitsaError as error:  # names that it quotes from files may hold line breaks
        raise KapitsaError(" ".join(str(error).splitlines())) from None
    drafting = _Drafting(target, backend, quantize)
    entries = [entry for item in wanted for entry in drafting.resolve(item)]
    parts = Parts(
        model=target.model,
        settings=target.settings,
        tokenizer=target.read_tokenizer(),
        backend=backend,
        drafters=[(entry.label, entry.make) for entry in entries],
        context=target.model.context if max_context is None else max_context,
    )
    keys = [entry.key for entry in entries if entry.key is not None]
    if len(keys) < len(entries):
        return LLM(parts, BudgetStore())
    return LLM(parts, BudgetStore.for_setup(target.settings.fingerprint, keys, backend.name))


def _source(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path:
        raise _checks.wrong_type(name, "a hub id or a path", value)
    if isinstance(value, os.PathLike) and not path.startswith(("/", "~", ".")):
        path = f"./{path}"  # never a hub id or a keyword
    return _checks.text(name, path)


def _wanted_drafters(draft: object) -> list[str | Drafter]:
    items = list(draft) if isinstance(draft, list | tuple) else [draft]
    for item in items:
        if not isinstance(item, str | os.PathLike | Drafter):
            expected = "'auto', 'none', 'context', a model, a Drafter or a list of them"
            raise _checks.wrong_type("draft", expected, item)
    if items == ["none"]:
        return []
    if "none" in items:
        raise KapitsaError("draft 'none' cannot be combined with other drafters")
    return [item if isinstance(item, Drafter) else _source("draft", item) for item in items]


@dataclass(frozen=True)
class _Entry:
    label: str
    key: str | None  # what its learned budget is filed under, if that may be kept
    make: Callable[[], _core.Drafter]


@dataclass(frozen=True)
class _Drafting:
    target: LoadedModel
    backend: _core.Backend
    quantize: str

    def resolve(self, item: str | Drafter) -> list[_Entry]:
        if isinstance(item, Drafter):
            size = self.target.model.vocabulary
            make = partial(_core.python_drafter, partial(Session, item), size)
            key = None if item.name is None else f"python:{item.name}"
            return [_Entry(type(item).__name__, key, make)]
        if item == "context":
            return [_Entry("context", "context", _core.context_drafter)]
        if item == "auto":
            return self.resolve("context") + self._partner()
        return [self._model(item)]

    def _partner(self) -> list[_Entry]:
        name = known_drafter(self.target.spec, chat=self.target.settings.chat_template is not None)
        try:
            return [] if name is None else [self._model(name)]
        except KapitsaError as error:
            notice(f"drafting from the context alone, because {error}")
            return []

    def _model(self, name: str) -> _Entry:
        # At 4 bits a small model guesses so much worse that its cheaper steps are no gain.
        precision = "none" if self.quantize == "none" else "auto"
        try:
            drafter = load_model(name, precision, self.backend, drafting=True)
            _core.check_same_vocabulary(self.target.model, drafter.model)
        except KapitsaError as error:
            raise KapitsaError(f"{name} cannot draft: {one_line(error)}") from None
        make = partial(_core.model_drafter, self.target.model, drafter.model, self.backend)
        return _Entry(name, drafter.settings.fingerprint, make)
