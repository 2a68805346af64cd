"""Drafters written in Python."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from kapitsa._base import checks


class Drafter(ABC):
    """Guesses tokens for the tree. Its guesses change the speed of a reply and never its text.

    The methods are called on the engine's thread in the middle of a round, so they must not use the
    same LLM. `context` is the prompt and the reply so far, in a list that belongs to the engine: do
    not change it.
    """

    name: str | None = None
    """If set, what the budget learns about this drafter is saved under that name."""

    @abstractmethod
    def propose(self, context: Sequence[int], path: Sequence[int]) -> Iterable[tuple[int, float]]:
        """Guesses for the token after `context` and `path`, as pairs of id and probability.

        `path` is empty in a round's first call. Later calls ask what follows the most promising
        guesses, which may be another drafter's. The probabilities need only be in the right order,
        since the budget learns their worth.
        """

    def commit(self, context: Sequence[int], emitted: Sequence[int]) -> None:  # noqa: B027
        """Called after each round. `context` now ends with the round's `emitted` tokens."""


class Session:
    """One sequence's use of a Drafter. C++ calls these methods."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._context: list[int] = []

    def extend(self, tokens: list[int]) -> None:
        self._context += tokens

    def propose(self, path: list[int]) -> list[tuple[int, float]]:
        guesses = self._drafter.propose(self._context, path)
        listed = checks.items("a drafter's proposal", guesses, any_order=True)
        return [_guess(guess) for guess in listed]

    def commit(self, count: int) -> None:
        self._drafter.commit(self._context, self._context[-count:])


def _guess(guess: object) -> tuple[int, float]:
    if not isinstance(guess, tuple | list) or len(guess) != 2:
        raise checks.wrong_type("a drafter's guess", "a pair of token id and probability", guess)
    token, probability = guess
    return (
        checks.integer("a drafter's token id", token),
        checks.real("a drafter's probability", probability),
    )
