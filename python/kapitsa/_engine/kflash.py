"""The KFlash core, usable with any forward pass."""

import math
from collections.abc import Iterable, Mapping

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError


class Tree:
    """Up to 64 tokens to be checked in one pass, with parents before their children.

    Row 0 is the anchor, the newest token, and its parent is -1.
    """

    __slots__ = ("_native",)

    def __init__(self, tokens: Iterable[int], parents: Iterable[int]) -> None:
        self._native = _core.Tree(
            checks.integers("tokens", tokens), checks.integers("parents", parents)
        )

    @property
    def tokens(self) -> list[int]:
        return self._native.tokens

    @property
    def parents(self) -> list[int]:
        return self._native.parents

    @property
    def depths(self) -> list[int]:
        """After a history of P tokens, a row stands at position P + depth."""
        return self._native.depths

    @property
    def masks(self) -> list[int]:
        """For each row, a bit for itself and one for each ancestor: the rows it may attend to."""
        return self._native.masks

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tree):
            return NotImplemented
        return (self.tokens, self.parents) == (other.tokens, other.parents)

    def __hash__(self) -> int:
        return hash((*self.tokens, *self.parents))

    def __reduce__(self) -> tuple[type["Tree"], tuple[list[int], list[int]]]:
        return Tree, (self.tokens, self.parents)

    def __repr__(self) -> str:
        return f"Tree(tokens={self.tokens}, parents={self.parents})"


def native_tree(tree: object) -> _core.Tree:
    if not isinstance(tree, Tree):
        raise checks.wrong_type("tree", "a kapitsa.Tree", tree)
    return tree._native  # noqa: SLF001


def kf_accept(tree: Tree, choices: Iterable[int]) -> tuple[list[int], int]:
    """Follows the target's choices from row 0 for as long as a child holds them.

    `choices[row]` is the target's token after that row. Returns the path of rows, and the choice
    after the last of them, which is the next anchor.
    """
    tokens = checks.integers("choices", choices)
    if min(tokens, default=0) < 0:
        raise KapitsaError(f"choices holds the negative token id {min(tokens)}")
    return _core.kf_accept(native_tree(tree), tokens)


class KfBudget:
    """Learns how often a drafter is right and what rows cost, and chooses the tree that pays.

    In each round, give `prune` the drafter's tree, verify what it returns, and tell `observe` the
    outcome. `draft_probs[row]` is the drafter's own probability for that row, given its parent;
    row 0's is not used. `context` is the number of tokens before the anchor.
    """

    def __init__(self) -> None:
        self._native = _core.Budget()

    @staticmethod
    def best_rows(
        expected: Mapping[int, float], cost_ms: Mapping[int, float], rate: float | None = None
    ) -> int:
        """The size with the most expected / cost, or given a rate, the most expected - rate * cost.

        The rate is in tokens per millisecond. A tie goes to the smaller size.
        """
        tokens, costs = _by_rows("expected", expected), _by_rows("cost_ms", cost_ms)
        if tokens.keys() != costs.keys():
            raise KapitsaError(
                f"expected has the sizes {sorted(tokens)}, but cost_ms has {sorted(costs)}"
            )
        if rate is not None and not 0 <= (rate := checks.real("rate", rate)) < math.inf:
            raise KapitsaError(f"rate must be finite and not negative, not {rate}")
        return _core.Budget.best_rows([(n, tokens[n], costs[n]) for n in sorted(tokens)], rate)

    def set_rows(self, counts: Iterable[int]) -> None:
        """Allows only these row counts, and 1, which is not drafting."""
        self._native.set_rows(checks.integers("counts", counts, any_order=True))

    def set_wide(self, capacity: int) -> None:
        """Allows counts above 8 only up to `capacity`. With 0, none are."""
        self._native.set_wide(checks.integer("capacity", capacity))

    @property
    def allowed_rows(self) -> list[int]:
        return self._native.allowed_rows()

    @property
    def rate(self) -> float | None:
        """Recent tokens per millisecond; None for the first few rounds."""
        return self._native.rate()

    def calibrated(self, probability: float, depth: int = 1) -> float:
        """How often a guess of this probability has really been accepted."""
        return self._native.calibrated(
            checks.real("probability", probability), checks.integer("depth", depth)
        )

    def cost_ms(self, rows: int, context: int = 0) -> float | None:
        """The expected time of a round; None until one has been observed."""
        return self._native.cost_ms(
            checks.integer("rows", rows), checks.integer("context", context)
        )

    def prune(
        self, tree: Tree, draft_probs: Iterable[float], context: int = 0
    ) -> tuple[Tree, list[float]]:
        """The part of the tree that is worth verifying, best rows first, and its `draft_probs`.

        It has an allowed number of rows, or all of them if the tree falls short of that number.
        """
        kept, probabilities = self._native.prune(
            native_tree(tree),
            checks.reals("draft_probs", draft_probs),
            checks.integer("context", context),
        )
        return Tree(kept.tokens, kept.parents), probabilities

    def observe(
        self,
        tree: Tree,
        draft_probs: Iterable[float],
        path: Iterable[int],
        seconds: float,
        context: int = 0,
    ) -> None:
        """Learns from a round: the verified tree, the accepted path, and the whole round's time."""
        self._native.observe(
            native_tree(tree),
            checks.reals("draft_probs", draft_probs),
            checks.integers("path", path),
            checks.integer("context", context),
            checks.real("seconds", seconds) * 1000,
        )


def _by_rows(name: str, table: object) -> dict[int, float]:
    if not isinstance(table, Mapping):
        raise checks.wrong_type(name, "a dict by row count", table)
    checked = {}
    for rows, value in table.items():
        number = checks.real(f"{name}[{rows}]", value)
        if not 0 < number < math.inf:
            raise KapitsaError(f"{name}[{rows}] must be positive and finite, not {number}")
        checked[checks.integer(f"each size in {name}", rows, range(1, 65))] = number
    return checked
