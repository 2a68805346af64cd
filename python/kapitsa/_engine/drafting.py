"""From what the user gave as `draft` to loaded drafters."""

import itertools
import os
from collections.abc import Sequence
from functools import partial

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, UnfitError, notice, one_line
from kapitsa._engine.drafter import Drafter, Session
from kapitsa._engine.target import Target
from kapitsa._formats.settings import Settings
from kapitsa._loading.loader import open_model
from kapitsa._loading.native import unpack_tokenizer
from kapitsa._models.registry import known_drafter
from kapitsa._text.tokenizer import Tokenizer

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


class Drafting:
    """Adds drafters to a target's builder, and keeps a label and a key for each."""

    def __init__(self, target: Target, exact: bool) -> None:
        self._target = target
        self._builder = target.builder
        self._exact = exact  # drafters keep their weights, and score the whole vocabulary
        self.labels: list[str] = []
        self.keys: list[str | None] = []  # what the learned budget is filed under, if it may be
        self.tokenizers: dict[int, Tokenizer] = {}  # of those with another vocabulary

    def add(self, item: str | Drafter) -> None:
        if isinstance(item, Drafter):
            self._builder.add_python_drafter(partial(Session, item))
            key = None if item.name is None else f"python:{item.name}"
            self._note(item.name or type(item).__name__, key)
        elif item in ("context", "auto"):
            self._builder.add_context_drafter()
            self._note("context", "context")
            if item == "auto":
                self._add_partner()
        elif item == "mtp":
            if not _core.has_mtp_head(self._target.file):
                raise KapitsaError(f"{self._target.name} has no MTP head: many converters drop it")
            self._builder.add_mtp_head(self._target.file, self._exact)
            self._note("mtp", "mtp")
        else:
            self._add_checkpoint(item)

    def _note(self, label: str, key: str | None) -> None:
        """Statistics are kept by label, so one that recurs gets a number."""
        labels = itertools.chain([label], (f"{label} {number}" for number in itertools.count(2)))
        self.labels.append(next(each for each in labels if each not in self.labels))
        self.keys.append(key)

    def _add_partner(self) -> None:
        target = self._target
        has_head = _core.has_mtp_head(target.file)
        if name := known_drafter(
            target.name, target.sizes, target.settings.chat_template is not None
        ):
            try:
                return self._add_checkpoint(name)
            except KapitsaError as error:
                rest = "and the MTP head" if has_head else "alone"
                notice(f"drafting from the context {rest}, because {error}")
        return self.add("mtp") if has_head else None

    def _add_checkpoint(self, name: str) -> None:
        def build(file: _core.NativeFile, settings: Settings) -> str:
            packed = file.read("tokenizer") if file.has("tokenizer") else None
            if self._builder.add_drafter(file, self._exact):
                self.tokenizers[len(self.labels)] = unpack_tokenizer(packed, settings)
            return settings.fingerprint

        try:
            key = open_model(name, "none" if self._exact else "auto", build, drafting=True)
        except KapitsaError as error:
            kind = UnfitError if isinstance(error, UnfitError) else KapitsaError
            raise kind(f"{name} cannot draft: {one_line(error)}") from None
        self._note(name, key)
