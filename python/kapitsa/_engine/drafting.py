"""From what the user gave as `draft` to loaded drafters."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, UnfitError, notice, one_line
from kapitsa._engine.drafter import Drafter, Session
from kapitsa._formats.settings import Settings
from kapitsa._loading.loader import LoadedModel, open_model
from kapitsa._models.registry import known_drafter

Location = str | os.PathLike[str]
Draft = Location | Drafter | Sequence[Location | Drafter]


def wanted_drafters(draft: object) -> list[str | Drafter]:
    items = list(draft) if isinstance(draft, list | tuple) else [draft]
    for item in items:
        if not isinstance(item, str | os.PathLike | Drafter):
            expected = "'auto', 'none', 'context', 'mtp', a model, a Drafter or a list of them"
            raise checks.wrong_type("draft", expected, item)
    if items == ["none"]:
        return []
    if "none" in items:
        raise KapitsaError("draft 'none' cannot be combined with other drafters")
    return [item if isinstance(item, Drafter) else checks.location("draft", item) for item in items]


@dataclass(frozen=True)
class LoadedDrafter:
    label: str
    key: str | None  # what its learned budget is filed under, if that may be kept
    make: Callable[[], _core.Drafter]  # one for each engine


def labelled(drafters: Sequence[LoadedDrafter]) -> dict[str, Callable[[], _core.Drafter]]:
    """Statistics are kept by label, so one that recurs gets a number."""
    makers: dict[str, Callable[[], _core.Drafter]] = {}
    for drafter in drafters:
        numbered = (f"{drafter.label} {number}" for number in itertools.count(2))
        labels = itertools.chain([drafter.label], numbered)
        makers[next(label for label in labels if label not in makers)] = drafter.make
    return makers


@dataclass(frozen=True)
class Drafting:
    name: str  # of the target
    target: LoadedModel
    backend: _core.Backend
    exact: bool  # drafters keep their weights, and score the whole vocabulary

    def resolve(self, item: str | Drafter) -> list[LoadedDrafter]:
        if isinstance(item, Drafter):
            size = self.target.model.vocabulary
            make = partial(_core.python_drafter, partial(Session, item), size)
            key = None if item.name is None else f"python:{item.name}"
            return [LoadedDrafter(item.name or type(item).__name__, key, make)]
        if item == "context":
            return [LoadedDrafter("context", "context", _core.context_drafter)]
        if item == "auto":
            return self.resolve("context") + self._partner()
        return [self._mtp() if item == "mtp" else self._checkpoint(item)]

    def _partner(self) -> list[LoadedDrafter]:
        chat = self.target.settings.chat_template is not None
        has_head = _core.has_mtp_head(self.target.file)
        if name := known_drafter(self.name, self.target.sizes, chat):
            try:
                return [self._checkpoint(name)]
            except KapitsaError as error:
                rest = "and the MTP head" if has_head else "alone"
                notice(f"drafting from the context {rest}, because {error}")
        return [self._mtp()] if has_head else []

    def _mtp(self) -> LoadedDrafter:
        if not _core.has_mtp_head(self.target.file):
            raise KapitsaError(f"{self.name} has no MTP head: many converters drop it")
        head = _core.load_mtp_head(self.target.file, self.target.model, self.backend)
        make = partial(_core.mtp_drafter, head, self.backend, not self.exact)
        return LoadedDrafter("mtp", "mtp", make)

    def _checkpoint(self, name: str) -> LoadedDrafter:
        try:
            quantize = "none" if self.exact else "auto"
            return open_model(name, quantize, partial(self._build, name), drafting=True)
        except KapitsaError as error:
            kind = UnfitError if isinstance(error, UnfitError) else KapitsaError
            raise kind(f"{name} cannot draft: {one_line(error)}") from None

    def _build(self, name: str, file: _core.NativeFile, settings: Settings) -> LoadedDrafter:
        target, backend = self.target.model, self.backend
        if file.has("drafter"):
            block = _core.load_block_model(file, target, backend)
            make = partial(_core.block_drafter, block, backend, not self.exact)
        else:
            model = _core.load_model(file, backend)
            _core.check_same_vocabulary(target, model)
            make = partial(_core.model_drafter, target, model, backend, not self.exact)
        return LoadedDrafter(name, settings.fingerprint, make)
