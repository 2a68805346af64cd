"""Writes a large file so that a kill, a full disk or a second writer cannot leave it half done.

Beside it lie a .lock and a .partial file while it is written. If a kill leaves them behind, the
next writer takes them over. Their names hold a hash, so that no user's file can pass for one.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import OWN_NAMES, digest, label_of

LOCK, PARTIAL = ".lock", ".partial"


def beside(path: Path, suffix: str) -> Path:
    if OWN_NAMES["models"].fullmatch(path.name):  # which has a hash already
        return path.with_name(path.name + suffix)
    return path.with_name(f"{label_of(path.name)}-{digest(path.name)[:12]}{suffix}")


def _never_through_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """The right to write or remove `path`. Without `wait`, raises BlockingIOError if it is taken.

    The holder removes the lock's file, so one who waited on it must start again with a new one.
    """
    lock_path = beside(path, LOCK)
    while True:
        with open(lock_path, "a", opener=_never_through_a_link) as lock:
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
                        if lock.tell() == 0:  # as ours always are
                            lock_path.unlink()
                return


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which becomes `path` only if the block succeeds."""
    partial = beside(path, PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # since truncating would reach through a link
        yield partial
        partial.replace(path)
    except OSError as error:
        raise KapitsaError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
