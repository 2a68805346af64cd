"""The output of a job. Every line says which job it is from, so the file alone can resume it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from kapitsa._base.errors import KapitsaError
from kapitsa._batch.rows import Row

_ID = "batch_req_"  # followed by the row's number
_LINE_START = f'{{"id": "{_ID}'.encode()


@dataclass(frozen=True)
class JobStamp:
    """All that decides the results. The model, the options and the input are digests."""

    started: str  # in ISO 8601, with the time zone
    input: str
    options: str
    precision: str
    model: str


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


class Output:
    """It is not changed before `begin`, so a file that is refused stays as it was."""

    def __init__(self, path: Path, file: IO[bytes], rows: int, input_digest: str) -> None:
        self._path, self._file, self._input = path, file, input_digest
        self._done = bytearray(rows)
        self._job: JobStamp | None = None
        self._torn_at: int | None = None
        self.done = self.failed = 0
        self.first_error: str | None = None
        self._read()
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self.started = self._job.started if self._job else now

    def lacks(self, row: Row) -> bool:
        return not self._done[row.number - 1]

    def _refuse(self, cause: str) -> KapitsaError:
        return KapitsaError(f"{self._path} {cause}: give another OUT, or delete it to start over")

    def _not_ours(self, where: str = "") -> KapitsaError:
        return KapitsaError(
            f"{self._path} is not the output of kapitsa batch{where}: give another OUT"
        )

    def _read(self) -> None:
        self._file.seek(0)
        offset = 0
        for line, data in enumerate(self._file, 1):
            if data.strip() and self._torn_at is not None:
                raise self._refuse(f"has a damaged line before line {line}")
            if data.strip() and not self._take(data, line):
                # After a power cut, the end of a file may hold anything.
                if not (self._job or _LINE_START.startswith(data[: len(_LINE_START)])):
                    raise self._not_ours()
                self._torn_at = offset
            offset += len(data)
            if not data.endswith(b"\n") and self._torn_at is None:
                self._torn_at = offset - len(data)

    def _take(self, data: bytes, line: int) -> bool:
        """False if it may be torn. A tear never leaves JSON, unless it took only the line end."""
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            return False
        try:
            job, number = JobStamp(**fields["job"]), int(fields["id"].removeprefix(_ID))
            datetime.fromisoformat(job.started)
            message = fields["error"] and str(fields["error"]["message"])
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._not_ours(f" at line {line}") from None
        if job.input != self._input or not 1 <= number <= len(self._done):
            raise self._refuse("came from another input")
        if self._job not in (None, job) or self._done[number - 1]:
            raise self._refuse("holds the lines of more than one job")
        self._job = job
        if whole := data.endswith(b"\n"):
            self._count(number, message)
        return whole

    def _count(self, number: int, error: str | None) -> None:
        self._done[number - 1] = True
        self.done += 1
        self.failed += error is not None
        self.first_error = self.first_error or error

    def begin(self, job: JobStamp) -> None:
        """Refuses another job than the one in the file, and otherwise drops a torn last line."""
        old = self._job = self._job or job
        if old.precision != job.precision:
            raise self._refuse(f"came from precision {old.precision}, not {job.precision}")
        if old.model != job.model:
            raise self._refuse("came from another model")
        if old.options != job.options:
            raise self._refuse("came from other options on the command line")
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)

    def write(self, result: Result) -> None:
        if result.job != self._job:
            raise KapitsaError("the workers do not all have the same model")
        if self._done[result.number - 1]:  # Ray may repeat the work of a lost worker
            return
        try:
            self._file.write(result.encode())
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # closing tries the write again, and would replace the message
                self._file.close()
            raise KapitsaError(f"cannot write {self._path}: {error.strerror}") from None
        self._count(result.number, result.error["message"] if result.error else None)


@contextmanager
def open_output(path: Path, rows: int, input_digest: str) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise KapitsaError(f"{path} must be a file, since a job resumes from its output")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise KapitsaError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KapitsaError(f"another job is writing {path}") from None
        yield Output(path, file, rows, input_digest)
        os.fsync(file.fileno())
