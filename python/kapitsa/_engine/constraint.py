"""Constraints written in Python."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from kapitsa._base import checks


class Constraint(ABC):
    """Limits the tokens of one reply. It follows the accepted text only, and never has to go back.

    The methods are called on the engine's thread in the middle of a round, so they must not use the
    same LLM.
    """

    @abstractmethod
    def mask(self) -> NDArray[np.bool_] | None:
        """Whether each token id may come next, or None if any may. Ids beyond its end may not."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Takes the token that was chosen."""


class PackedConstraint:
    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def advance(self, token: int) -> None:
        self._constraint.advance(token)

    def mask(self) -> bytes | None:
        mask = self._constraint.mask()
        if mask is None:
            return None
        if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_ or mask.ndim != 1:
            raise checks.wrong_type("a constraint's mask", "a vector of booleans or None", mask)
        return np.packbits(mask, bitorder="little").tobytes()
