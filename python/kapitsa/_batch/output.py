"""The output of a job. Every line says which job it is from, so the file alone can resume it."""

import fcntl
import json
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from io import FileIO
from pathlib import Path
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._batch.rows import Row
from kapitsa._batch.stamp import JobStamp

_ID = "batch_req_"  # followed by the row's number
_OPENING = f'{{"id": "{_ID}0", "custom_id": '.encode()  # with 0 for the number
_MIXED_ADVICE = "replies may differ, so add --allow-mixed to finish the job all the same"


@dataclass(frozen=True)
class Result:
    """For one row: the body of its response, or its error."""

    job: JobStamp
    number: int
    custom_id: str | int | None
    body: dict[str, Any] | None = None
    error: dict[str, Any] | None = None

    @classmethod
    def failure(cls, job: JobStamp, row: Row, code: str, cause: str) -> "Result":
        error = {"code": code, "message": f"line {row.line}: {cause}", "line": row.line}
        return cls(job, row.number, row.custom_id, error=error)

    @property
    def tokens(self) -> int:
        usage = (self.body or {}).get("usage") or {}
        return int(usage.get("completion_tokens") or usage.get("output_tokens") or 0)

    def encode(self) -> bytes:
        name = f"{_ID}{self.number}"
        response = self.body and {"status_code": 200, "request_id": name, "body": self.body}
        line = {"id": name, "custom_id": self.custom_id, "response": response, "error": self.error}
        return json.dumps(line | {"job": asdict(self.job)}).encode() + b"\n"


def _opening_of(data: bytes) -> bytes:
    return re.sub(rb"\d+", b"0", data[: 2 * len(_OPENING)], count=1)[: len(_OPENING)]


def _is_torn(data: bytes) -> bool:
    """Whether a write of ours that was cut short can have left this at the end of a file. After a
    power cut, zeros may stand for the rest."""
    data = data.rstrip(b"\0")
    if data.endswith(b"\n") or not data.isascii() or not _OPENING.startswith(_opening_of(data)):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(data.decode())
    except (ValueError, RecursionError):
        return True
    return end == len(data)


class Output:
    """It is not changed before `begin`, so a file that is refused stays as it was."""

    _OTHER_INPUT = "another input"

    def __init__(self, file: FileIO, rows: int, input_digest: str, out: Path) -> None:
        """`out` is the file that the user named, whose removal starts the job over."""
        self._path, self._file, self._input, self._out = file.name, file, input_digest, out
        self._ends = array("q", [0]) * rows  # of each row's line; 0 if it has none
        self._lengths = array("I", [0]) * rows
        self._stamps: list[JobStamp] = []
        self._names: set[str] = set()  # that its replies give the model
        self._mixed = False
        self._size = 0  # without a torn last line
        self._lacks_line_end = False
        self.done = self.failed = 0
        self.first_error: str | None = None
        self._read()
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self.started = self._stamps[0].started if self._stamps else now

    def lacks(self, row: Row) -> bool:
        return not self._ends[row.number - 1]

    def line_for(self, number: int) -> dict[str, Any] | None:
        if number > len(self._ends) or not (end := self._ends[number - 1]):
            return None
        length = self._lengths[number - 1]
        line: dict[str, Any] = json.loads(os.pread(self._file.fileno(), length, end - length))
        return line

    def _refuse(self, cause: str) -> KapitsaError:
        return KapitsaError(f"{self._out} {cause}: give another OUT, or delete it to start over")

    def _not_ours(self, where: str = "") -> KapitsaError:
        return KapitsaError(
            f"{self._path} is not the output of kapitsa batch{where}: give another OUT"
        )

    def _read(self) -> None:
        with os.fdopen(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for line, data in enumerate(lines, 1):
                if not data.strip() or self._take(data, line):
                    self._size += len(data)
                    self._lacks_line_end = not data.endswith(b"\n")
                elif not _is_torn(data) or not (self._stamps or data.strip(b"\0")):
                    if not self._stamps:
                        raise self._not_ours()
                    raise KapitsaError(
                        f"line {line} of {self._path} is not JSON: mend it or remove it to go on"
                    )

    def _take(self, data: bytes, line: int) -> bool:
        """False if it is not JSON."""
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            return False
        try:
            job, number = JobStamp(**fields["job"]), int(fields["id"].removeprefix(_ID))
            datetime.fromisoformat(job.started)
            message = fields["error"] and str(fields["error"]["message"])
            if fields["response"]:
                self._names.add(str(fields["response"]["body"]["model"]))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._not_ours(f" at line {line}") from None
        if job.input != self._input or not 1 <= number <= len(self._ends):
            raise self._refuse(f"came from {self._OTHER_INPUT}")
        if job not in self._stamps:
            self._stamps.append(job)
        first = self._stamps[0]
        if self._ends[number - 1] or first.started != job.started or first.other_job(job, True):
            raise self._refuse("holds the lines of more than one job")
        self._count(number, len(data), message)
        return True

    def _count(self, number: int, length: int, error: str | None) -> None:
        """For a line that follows the first `_size` bytes."""
        self._ends[number - 1], self._lengths[number - 1] = self._size + length, length
        self.done += 1
        self.failed += error is not None
        self.first_error = self.first_error or error

    def begin(self, job: JobStamp, model_name: str, mixed: bool) -> None:
        """Refuses another job than the one in the file, and unless `mixed` another engine.
        Otherwise it drops a torn last line."""
        for old in self._stamps:
            if cause := old.other_job(job, same_name=model_name in (self._names or {model_name})):
                names = f" ({', '.join(sorted(self._names))})" if self._names else ""
                raise self._refuse(f"came from {cause}{names if old.model != job.model else ''}")
        for old in () if mixed else self._stamps:
            if cause := old.other_engine(job):
                raise KapitsaError(f"{self._out} came from {cause}: {_MIXED_ADVICE}")
        self._job, self._mixed = job, mixed
        if self._size < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(self._size)
        if self._lacks_line_end:
            self._size += append(self._file, b"\n")

    def write(self, result: Result) -> None:
        if cause := result.job.other_job(self._job, same_name=True):
            raise KapitsaError(f"the workers differ, and one has {cause}")
        if not self._mixed and (cause := result.job.other_engine(self._job)):
            raise KapitsaError(f"the workers differ, and one has {cause}: {_MIXED_ADVICE}")
        if self._ends[result.number - 1]:  # Ray may repeat the work of a lost worker
            return
        length = append(self._file, result.encode())
        self._count(result.number, length, result.error["message"] if result.error else None)
        self._size += length

    def discard(self) -> None:
        """Leaves nothing that could block another job."""
        self._file.truncate(0)


def append(file: FileIO, data: bytes) -> int:
    """All of it, or nothing."""
    size, written = os.fstat(file.fileno()).st_size, 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError as error:
        with suppress(OSError):
            file.truncate(size)
        raise KapitsaError(f"cannot write {file.name}: {error.strerror}") from None
    return written


@contextmanager
def open_output(path: Path, rows: int, input_digest: str) -> Iterator[Output]:
    with appending(path) as file:
        yield Output(file, rows, input_digest, path)


def remove_output(path: Path) -> None:
    """Only if a job wrote it, and none is writing it."""
    if path.is_file():
        with appending(path) as file:
            if _opening_of(os.pread(file.fileno(), 2 * len(_OPENING), 0)) == _OPENING:
                path.unlink()


@contextmanager
def appending(path: Path) -> Iterator[FileIO]:
    """For one job alone. A new file that stays empty is removed again."""
    if path.exists() and not path.is_file():
        raise KapitsaError(f"{path} must be a file, since a job resumes from its output")
    is_new = not os.path.lexists(path)
    try:
        file = FileIO(path, "a+")
    except OSError as error:
        raise KapitsaError(f"cannot write {path}: {error.strerror}") from None
    with file:
        if not _lock(file):
            raise KapitsaError(f"another job is writing {path}")
        try:
            yield file
            os.fsync(file.fileno())
        finally:
            with suppress(OSError):
                stat = os.fstat(file.fileno())
                if is_new and stat.st_size == 0 and os.path.samestat(stat, path.stat()):
                    path.unlink()


def _lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(file.fileno()).st_nlink > 0  # or its last holder has just removed it
