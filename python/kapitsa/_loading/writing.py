"""Writes a large file so that a kill, a full disk or a second writer cannot leave it half done.

Beside NAME lie NAME.lock and NAME.partial while it is written. If a kill leaves them behind, the
next writer takes them over.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from kapitsa._base.errors import KapitsaError

LOCK, PARTIAL = ".lock", ".partial"


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """The right to write or remove `path`. Without `wait`, raises BlockingIOError if it is taken.

    The holder removes the lock's file, so one who waited on it must start again with a new one.
    """
    lock_path = beside(path, LOCK)
    while True:
        with lock_path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                current = os.path.samestat(os.fstat(lock.fileno()), lock_path.stat())
            except FileNotFoundError:
                current = False
            if current:
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        lock_path.unlink()
                return


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which becomes `path` only if the block succeeds."""
    partial = beside(path, PARTIAL)
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise KapitsaError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
