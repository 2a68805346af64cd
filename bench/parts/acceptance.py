"""Measuring tokens per round, from a budget that has learned nothing yet."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import kapitsa
from kapitsa._engine.load import load_runtime
from kapitsa._engine.runtime import Runtime
from kapitsa._loading.loader import open_model


@contextmanager
def fresh_model(target: str | Path, home: Path, **options: Any) -> Iterator[Runtime]:
    """Converted files stay in `home` for the next one, and what the budget learns does not."""
    with mock.patch.dict(os.environ, KAPITSA_HOME=str(home)):
        try:
            yield load_runtime(target, **options)
        finally:
            shutil.rmtree(home / "budgets", ignore_errors=True)


def converted(drafter: Path, home: Path, precision: str) -> Path:
    """A native file keeps its precision, so a drafter can have any, whatever its target's is."""
    with mock.patch.dict(os.environ, KAPITSA_HOME=str(home)):
        open_model(str(drafter), precision, lambda *_: None, drafting=True)
    return next((home / "models").glob(f"{drafter.name}-{precision}-*.kap"))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def tokens_per_round(replies: Sequence[kapitsa.Reply]) -> float:
    accepted = sum(reply.stats.accepted for reply in replies)
    return 1 + accepted / sum(reply.stats.rounds for reply in replies)
