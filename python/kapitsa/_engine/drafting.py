"""From what the user gave as `draft` to loaded drafters."""

import itertools
import os
from collections.abc import Sequence
from functools import partial

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, UnfitError, notice, one_line
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._engine.drafter import Drafter, Session
from kapitsa._engine.target import Target
from kapitsa._formats.settings import Settings
from kapitsa._loading.loader import open_model
from kapitsa._loading.mtp_file import find_mtp_file
from kapitsa._loading.native import read_tokenizer
from kapitsa._models.pairs import small_models, trained_drafter

Location = str | os.PathLike[str]
Draft = Location | Drafter | Sequence[Location | Drafter]

_BF16_OVER_Q6 = 2.5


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
        self.weight_bytes = 0  # of those with files of their own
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
            self._add_mtp_head()
        else:
            self._add_checkpoint(item)

    def _note(self, label: str, key: str | None) -> None:
        """Statistics are kept by label, so one that recurs gets a number."""
        labels = itertools.chain([label], (f"{label} {number}" for number in itertools.count(2)))
        self.labels.append(next(each for each in labels if each not in self.labels))
        self.keys.append(key)

    def _add_partner(self) -> None:
        """The first that loads: a trained drafter, the MTP head, a small model. A drafter that
        cannot follow the target's reasoning gets the next one beside it."""
        target = self._target
        pair = None if target.has_adapter else trained_drafter(target.name, target.sizes)
        if pair and self._try_checkpoint(pair.drafter) and pair.thinks:
            return None
        if _core.has_mtp_head(target.file):
            return self.add("mtp")
        if (head := find_mtp_file(target.name)) and self._try_checkpoint(head, "mtp"):
            return None
        if not target.file.has("tokenizer"):
            return None  # it has no text to meet another vocabulary in
        # Unquantised, a small model is that much larger too.
        megabytes = self._builder.bytes_per_token / 1e6 / (_BF16_OVER_Q6 if self._exact else 1)
        chat = target.settings.chat_template is not None
        for name in small_models(target.name, target.sizes, chat, megabytes):
            if self._try_checkpoint(name):
                break
        return None

    def _try_checkpoint(self, name: str, label: str | None = None) -> bool:
        try:
            self._add_checkpoint(name, label)
        except KapitsaError as error:
            notice(f"leaving out a drafter, because {error}")
            return False
        return True

    def _add_mtp_head(self) -> None:
        target = self._target
        if _core.has_mtp_head(target.file):
            self._builder.add_mtp_head(target.file, self._exact)
            self._note("mtp", "mtp")
        elif head := find_mtp_file(target.name):
            self._add_checkpoint(head, "mtp")
        else:
            raise KapitsaError(f"{target.name} has no MTP head: many converters drop it")

    def _add_checkpoint(self, name: str, label: str | None = None) -> None:
        def build(file: _core.NativeFile, settings: Settings) -> str:
            if self._builder.add_drafter(file, self._exact):
                self.tokenizers[len(self.labels)] = read_tokenizer(file, settings)
            self.weight_bytes += file.weight_bytes
            return settings.fingerprint

        try:
            key = open_model(name, "none" if self._exact else "auto", build, drafting=True)
        except KapitsaError as error:
            kind = UnfitError if isinstance(error, UnfitError) else KapitsaError
            raise kind(f"{name} cannot draft: {one_line(error)}") from None
        self._note(label or name, key)
