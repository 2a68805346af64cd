"""What stderr shows beside warnings and errors: progress, statistics and hints."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from huggingface_hub.utils.tqdm import disable_progress_bars
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from kapitsa._base.errors import notice
from kapitsa._base.terminal import say

_quiet = False


@contextmanager
def quietly() -> Iterator[None]:
    """For the whole process, as `--quiet` asks."""
    global _quiet
    _quiet = True
    disable_progress_bars()  # of downloads
    try:
        yield
    finally:
        _quiet = False


def is_quiet() -> bool:
    return _quiet


def status(text: str = "", end: str = "\n") -> None:
    if not _quiet:
        say(text, end, sys.stderr)


def hint(message: str) -> None:
    """A notice that warns of nothing."""
    if not _quiet:
        notice(message)


def progress_bar(
    *columns: ProgressColumn, transient: bool = False, estimate_seconds: float = 30
) -> Progress:
    """The time left comes from the speed over the last `estimate_seconds`."""
    return Progress(
        *columns,
        console=Console(stderr=True, quiet=_quiet),
        disable=_quiet,
        transient=transient,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=estimate_seconds,
    )


@contextmanager
def task_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share that is done."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with progress_bar(*columns) as progress:
        task = progress.add_task(description, total=1)
        yield lambda done: progress.update(task, completed=done)
