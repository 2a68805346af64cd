"""The file that a job reads, in any format."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kapitsa._base.errors import KapitsaError


class InputFile:
    """A job reads it more than once, so it must stay as it is."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path, self._file = path, file
        self._state = _state_of(file)

    def check_unchanged(self) -> None:
        if _state_of(self._file) != self._state:
            raise KapitsaError(f"{self.path} was changed during the job")

    def opened(self) -> io.BufferedReader:
        """From its start, whatever other readers do."""
        return io.BufferedReader(_Cursor(self._file.fileno()))


class _Cursor(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._at = descriptor, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._at += (count := os.preadv(self._descriptor, [buffer], self._at))
        return count


def _state_of(file: io.BufferedReader) -> tuple[int, int]:
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns


@contextmanager
def open_file(path: Path) -> Iterator[InputFile]:
    if path.exists() and not path.is_file():
        raise KapitsaError(f"{path} must be a file, since a job reads its input more than once")
    try:
        file = path.open("rb")
    except OSError as error:
        raise KapitsaError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield InputFile(path, file)
