"""A trained drafter as it is being gathered from its checkpoint."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.weights import Weights
from kapitsa._models.placed import Placed
from kapitsa._models.spec import Spec

LONGEST_CONTEXT = _core.LONGEST_CONTEXT  # it drafts for as long as the target goes on


@dataclass
class Parts:
    """A stored name may be several spellings, joined by |."""

    values: Config
    weights: Weights
    spec: Spec
    block: int = 0  # these two for a block drafter
    slots: int = 0
    scored: int = 0  # the rows of its head
    tensors: Placed = field(default_factory=dict)
    settings: dict[str, int] = field(default_factory=dict)
    data: dict[str, bytes] = field(default_factory=dict)  # further entries of the native file

    def find(self, stored: str, suffix: str = "") -> str:
        names = [f"model.{name}{suffix}" for name in stored.split("|")]
        return next(filter(self.weights.peek, names), names[0])

    def matrix(self, native: str, stored: str, rows: int, columns: int) -> None:
        self.tensors[native] = self.weights.take(self.find(stored), rows, columns)

    def vector(self, native: str, stored: str, *shape: int) -> None:
        tensor = self.weights.take(self.find(stored), *shape)
        self.tensors[native] = tensor.with_values(tensor.floats())

    def linear(self, native: str, module: str, rows: int, columns: int, bias: bool = False) -> None:
        self.tensors[native] = self.weights.take(self.find(module, ".weight"), rows, columns)
        if bias:
            self.tensors[f"{native}.bias"] = self.weights.take(self.find(module, ".bias"), rows)

    def taps(self, layers: list[int]) -> None:
        """The target's layers whose outputs it reads, from 0."""
        self.settings |= {"taps": len(layers)} | {f"taps.{at}": n for at, n in enumerate(layers)}

    def tables(self) -> None:
        """Most packagings leave out the embedding and the head, and mean the target's."""
        weights, spec = self.weights, self.spec
        weights.drop("model.t2d", "model.verifier_lm_head.weight", "model.verifier_norm.weight")
        self.scored = min(spec.vocabulary, self.values.size("draft_vocab_size", spec.vocabulary))
        if weights.peek("model.embed_tokens.weight"):
            self.linear("embedding", "embed_tokens", spec.vocabulary, spec.hidden)
        if weights.peek("lm_head.weight") or self.scored < spec.vocabulary:
            self.tensors["head"] = weights.take("lm_head.weight", self.scored, spec.hidden)
        if self.scored == spec.vocabulary:
            weights.drop("model.d2t")
        else:
            self.token_ids("target_ids", "d2t", np.arange(self.scored))

    def token_ids(self, native: str, stored: str, offsets: NDArray[np.intp]) -> None:
        ids = self.weights.take_integers(self.find(stored), len(offsets)) + offsets
        if ids.min() < 0 or ids.max() >= self.spec.vocabulary:
            raise KapitsaError(
                f"tensor {stored} leads outside the vocabulary of {self.spec.vocabulary} tokens"
            )
        self.data[native] = ids.astype("<i4").tobytes()

    def entries(self) -> dict[str, bytes]:
        settings = "".join(f"{name}={value}\n" for name, value in self.settings.items())
        return self.data | {"drafter": settings.encode()}
