"""The input of a job: JSON lines, read as a stream."""

import hashlib
import io
import json
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._batch.input_file import InputFile, open_file

LONGEST_LINE = 8 << 20  # characters, as a request to the server may have bytes

_OPENAI_KEYS = ("custom_id", "method", "url", "body")
_PROMPT_KEYS = ("tools", "system", "instructions", "messages", "prompt", "input")
_ROUTES = {  # of a row that is just a body
    "prompt": "/v1/completions",
    "messages": "/v1/chat/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
}
_SORTED_ROWS = 1024
_SORTED_CHARACTERS = 32 << 20


@dataclass(frozen=True)
class Row:
    number: int  # from 1, not counting blank lines
    line: int
    custom_id: str | int | None = None  # None if it cannot be read
    url: str = ""
    body: str = ""  # JSON
    start: str = ""  # the prompt, for finding rows that begin alike
    fault: str | None = None


def check_some_are_valid(path: Path, rows: Iterator[Row]) -> None:
    if (first := next(rows, None)) is None:
        raise KapitsaError(f"{path} has no rows")
    if first.fault is not None and all(row.fault is not None for row in rows):
        raise KapitsaError(f"no row of {path} is valid; line {first.line}: {first.fault}")


class Input:
    """It is read once to count the rows and check their ids, and again to answer them."""

    def __init__(self, file: InputFile) -> None:
        self._path, self._file = file.path, file
        self.count, self.digest = self._survey()
        check_some_are_valid(file.path, self.rows())

    def _survey(self) -> tuple[int, str]:
        """The digest is of what the rows ask, however they were saved."""
        lines: dict[str, int] = {}
        count, digest = 0, hashlib.sha256()
        for count, row in enumerate(self.rows(), 1):  # noqa: B007
            digest.update(json.dumps([row.custom_id, row.url, row.body]).encode())
            if row.custom_id is None:
                continue
            if (first := lines.setdefault(str(row.custom_id), row.line)) != row.line:
                raise KapitsaError(
                    f"{self._path}: lines {first} and {row.line} have the same custom_id, "
                    f"{reprlib.repr(row.custom_id)}"
                )
        return count, digest.hexdigest()[:16]

    def rows(self) -> Iterator[Row]:
        number = 0
        for line, text in enumerate(self._lines(), 1):
            self._file.check_unchanged()
            if number == 0 and text in ("[", "{"):
                raise KapitsaError(
                    f"{self._path} is not JSON lines: put one whole object on each line"
                )
            if text != "":
                yield _row(number := number + 1, line, text)

    def _lines(self) -> Iterator[str | None]:
        """None stands for one that is too long."""
        data = self._file.opened()
        # A byte that is not UTF-8 spoils only its own row.
        lines = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")
        try:
            while text := lines.readline(LONGEST_LINE + 1):
                whole = len(text) <= LONGEST_LINE or text.endswith("\n")
                yield text.lstrip("\ufeff").strip() if whole else None
                while text and not text.endswith("\n"):
                    text = lines.readline(LONGEST_LINE)
        except UnicodeError:
            raise KapitsaError(f"{self._path} is not text: save it as UTF-8") from None


@contextmanager
def open_input(path: Path) -> Iterator[Input]:
    with open_file(path) as file:
        yield Input(file)


def _row(number: int, line: int, text: str | None) -> Row:
    custom_id = None
    try:
        fields = _parse(text)
        custom_id = _custom_id(fields.pop("custom_id", None), number)
        _check_encoding(text or "")
        url, body = _request(fields)
        start = [body.get(key) for key in _PROMPT_KEYS]
        return Row(number, line, custom_id, url, json.dumps(body), json.dumps(start))
    except KapitsaError as error:
        return Row(number, line, custom_id, body=text or "", fault=str(error))
    except RecursionError:
        return Row(number, line, custom_id, fault="the row nests too deeply")


def _parse(text: str | None) -> dict[str, Any]:
    if text is None:
        raise KapitsaError(f"the row is longer than {LONGEST_LINE} characters")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise KapitsaError(f"the row is not JSON: {error.msg}, at column {error.colno}") from None
    except ValueError:
        raise KapitsaError("the row holds a number with too many digits") from None
    if not isinstance(fields, dict):
        raise checks.wrong_type("the row", "a JSON object", fields)
    return fields


def _check_encoding(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KapitsaError(
            f"the row is not UTF-8 at column {error.start + 1}: save the file as UTF-8"
        ) from None


def _custom_id(value: object, number: int) -> str | int:
    if value is None:
        return f"row-{number}"
    if isinstance(value, str) or type(value) is int:
        return value
    raise checks.wrong_type("custom_id", "a string or a whole number", value)


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A null is the same as no field, as in a table where only some rows have a column."""
    fields = {key: value for key, value in fields.items() if value is not None}
    if "url" not in fields and "body" not in fields:
        if len(named := _ROUTES.keys() & fields) != 1:
            raise KapitsaError(f"the row must have url and body, or one of {', '.join(_ROUTES)}")
        return _ROUTES[named.pop()], fields
    for key in fields:
        if key not in _OPENAI_KEYS:
            raise KapitsaError(f"{reprlib.repr(key)} cannot stand beside url and body")
    checks.choice("method", fields.get("method", "POST"), ("POST",))
    if not isinstance(body := fields.get("body"), dict):
        raise checks.wrong_type("body", "an object", body)
    return checks.text("url", fields.get("url")), body


def alike_together(rows: Iterable[Row]) -> Iterator[Row]:
    """Sorts a stretch at a time, so that a shared start is still cached when its next row comes."""
    stretch, size = [], 0
    for row in rows:
        stretch.append(row)
        size += len(row.body)
        if len(stretch) == _SORTED_ROWS or size > _SORTED_CHARACTERS:
            yield from sorted(stretch, key=lambda row: row.start)
            stretch, size = [], 0
    yield from sorted(stretch, key=lambda row: row.start)
