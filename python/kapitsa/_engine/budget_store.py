"""Keeps what a budget has learned from one run to the next."""

import contextlib
import time
from pathlib import Path

from kapitsa import _core
from kapitsa._base.whole_files import write_whole

_LARGEST_FILE = 1 << 20
_SECONDS_BETWEEN_SAVES = 10


class BudgetStore:
    """One budget's file, or none. Losing it costs a few slower rounds, so nothing here fails."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._saved_at, self._unsaved = time.monotonic(), False

    def restore(self, budget: _core.Budget) -> None:
        """A missing or damaged file leaves the budget fresh."""
        if self._path is not None:
            with contextlib.suppress(OSError), self._path.open("rb") as file:
                budget.load(file.read(_LARGEST_FILE))

    def reply_ended(self, budget: _core.Budget, drafted: bool, others_run: bool) -> None:
        """Writing the file holds up the other replies, so it is rare while there are any."""
        self._unsaved |= drafted
        can_wait = others_run and time.monotonic() - self._saved_at < _SECONDS_BETWEEN_SAVES
        if self._path is None or not self._unsaved or can_wait:
            return
        self._saved_at, self._unsaved = time.monotonic(), False
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, budget.save())
