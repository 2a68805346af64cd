"""Keeps what a budget has learned from one run to the next."""

import contextlib
from pathlib import Path

from kapitsa import _core
from kapitsa._base.whole_files import write_whole

_LARGEST_FILE = 1 << 20


class BudgetStore:
    """One budget's file, or none. Losing it costs a few slower rounds, so nothing here fails."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def restore(self, budget: _core.Budget) -> None:
        """A missing or damaged file leaves the budget fresh."""
        if self._path is not None:
            with contextlib.suppress(OSError), self._path.open("rb") as file:
                budget.load(file.read(_LARGEST_FILE))

    def save(self, state: bytes) -> None:
        if self._path is None:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, state)
