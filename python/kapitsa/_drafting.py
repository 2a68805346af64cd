"""From what the user gave as `draft` to loaded drafters."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kapitsa import _checks, _core
from kapitsa._drafter import Drafter, Session
from kapitsa._errors import KapitsaError, UnfitError, notice, one_line
from kapitsa.formats.loader import LoadedModel, open_model
from kapitsa.models.pairs import known_drafter

Source = str | os.PathLike[str]
Draft = Source | Drafter | Sequence[Source | Drafter]


def source_name(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path:
        raise _checks.wrong_type(name, "a hub id or a path", value)
    if isinstance(value, os.PathLike) and not path.startswith(("/", "~", ".")):
        path = f"./{path}"  # never a hub id or a keyword
    return _checks.text(name, path)


def wanted_drafters(draft: object) -> list[str | Drafter]:
    items = list(draft) if isinstance(draft, list | tuple) else [draft]
    for item in items:
        if not isinstance(item, str | os.PathLike | Drafter):
            expected = "'auto', 'none', 'context', 'mtp', a model, a Drafter or a list of them"
            raise _checks.wrong_type("draft", expected, item)
    if items == ["none"]:
        return []
    if "none" in items:
        raise KapitsaError("draft 'none' cannot be combined with other drafters")
    return [item if isinstance(item, Drafter) else source_name("draft", item) for item in items]


@dataclass(frozen=True)
class LoadedDrafter:
    label: str
    key: str | None  # what its learned budget is filed under, if that may be kept
    make: Callable[[], _core.Drafter]  # one for each engine


def distinct_labels(drafters: Sequence[LoadedDrafter]) -> list[str]:
    """Statistics are kept by label, so one that recurs gets a number."""
    labels = [drafter.label for drafter in drafters]
    return [
        f"{label} {labels[: at + 1].count(label)}" if label in labels[:at] else label
        for at, label in enumerate(labels)
    ]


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
        if name := known_drafter(self.name, self.target.spec, chat):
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
            make, settings = open_model(name, "none" if self.exact else "auto", self._build, True)
        except KapitsaError as error:
            kind = UnfitError if isinstance(error, UnfitError) else KapitsaError
            raise kind(f"{name} cannot draft: {one_line(error)}") from None
        return LoadedDrafter(name, settings.fingerprint, make)

    def _build(self, file: _core.NativeFile) -> Callable[[], _core.Drafter]:
        target, backend = self.target.model, self.backend
        if file.has("drafter"):
            block = _core.load_block_model(file, target, backend)
            return partial(_core.block_drafter, block, backend, not self.exact)
        model = _core.load_model(file, backend)
        _core.check_same_vocabulary(target, model)
        return partial(_core.model_drafter, target, model, backend, not self.exact)
