"""The output of a table: its rows in their order, each with its reply.

Replies end in any order, so they first go to a journal, which is the output of an ordinary job. The
table follows it row by row, and is only ever appended to. A resumed job makes the same bytes again,
and so finds out both where the table ends and whether someone has changed it.
"""

import codecs
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from io import FileIO
from pathlib import Path
from typing import Any

from kapitsa._base.errors import KapitsaError, notice
from kapitsa._base.progress import hint
from kapitsa._batch.output import Output, Result, append, appending, remove_output
from kapitsa._batch.stamp import JobStamp
from kapitsa._batch.table.input import TableInput
from kapitsa._batch.table.reader import filled_width
from kapitsa._batch.table.writer import encode_row

_OTHER_FORMATS = (".json", ".jsonl", ".ods", ".parquet", ".xls", ".xlsx")


class TableOutput(Output):
    _OTHER_INPUT = "another table, --prompt or --system"

    def __init__(
        self, table: FileIO, journal: FileIO, source: TableInput, schema: Mapping[str, Any] | None
    ) -> None:
        super().__init__(journal, source.count, source.digest, Path(table.name))
        self._table, self._source, self._is_json = table, source, schema is not None
        self._unchecked = os.fstat(table.fileno()).st_size  # bytes from earlier runs, at its end
        if self._unchecked and not self.done:
            raise self._refuse(f"exists, and has no journal {journal.name} to resume from")
        properties = (schema or {}).get("properties")
        self._fields = list(properties) if isinstance(properties, dict) else []
        self._separator = _separator_for(Path(table.name), source.reader.separator)
        self._rows, self._copied, self._checked = source.reader.rows(), 0, 0
        self.cut_off = 0  # replies that reached their limit

    def begin(self, job: JobStamp, model_name: str, mixed: bool) -> None:
        super().begin(job, model_name, mixed)
        self._catch_up()
        if self._unchecked:
            raise self._changed()

    def write(self, result: Result) -> None:
        super().write(self._whole(result))
        self._catch_up()

    def discard(self) -> None:
        self._table.truncate(0)
        self.cut_off = 0
        super().discard()

    def _whole(self, result: Result) -> Result:
        """JSON that was cut off cannot fill the columns."""
        try:
            if result.body is not None:
                self._reply_cells(result.body)
        except (ValueError, RecursionError):
            cause = "the reply ended before its JSON was whole: allow more with --max-tokens"
            return replace(result, body=None, error={"code": "incomplete", "message": cause})
        return result

    def _reply_cells(self, body: dict[str, Any]) -> list[str]:
        text = body["choices"][0]["message"]["content"] or ""
        if not self._is_json:
            return [text.strip()]
        value = json.loads(text)
        if not self._fields:
            return [_cell(value)]
        return [
            _cell(value.get(name) if isinstance(value, dict) else None) for name in self._fields
        ]

    def _catch_up(self) -> None:
        width, added = len(self._source.columns), max(1, len(self._fields))
        while (line := self.line_for(self._copied + 1)) is not None:
            if self._copied == 0:
                self._put(self._header())
            self._copied += 1
            _, cells = next(self._rows)
            if line["error"]:
                reply = [*[""] * added, line["error"]["message"]]
            else:
                body = line["response"]["body"]
                reply = [*self._reply_cells(body), ""]
                self.cut_off += body["choices"][0]["finish_reason"] == "length"
            own, surplus = (cells + [""] * width)[:width], cells[width : filled_width(cells)]
            self._put(encode_row([*own, *reply, *surplus], self._separator))

    def _header(self) -> bytes:
        names = list(self._source.columns)
        error = _unused("error", names)
        for name in self._fields or ["reply"]:
            names.append(_unused(name, [*names, error]))
        # Without the mark, Excel reads a legacy code page. Other programs may not expect one.
        mark = b"" if self._source.reader.encoding == "utf-8" else codecs.BOM_UTF8
        return mark + encode_row([*names, error], self._separator)

    def _put(self, data: bytes) -> None:
        old = data[: self._unchecked]
        if old and os.pread(self._table.fileno(), len(old), self._checked) != old:
            raise self._changed()
        self._checked, self._unchecked = self._checked + len(old), self._unchecked - len(old)
        if len(old) < len(data):
            append(self._table, data[len(old) :])

    def _changed(self) -> KapitsaError:
        return KapitsaError(
            f"{self._table.name} is not as the job left it. To have it written again from its "
            "journal, keep a copy and empty it; to start over, delete it"
        )


def _cell(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _unused(name: str, taken: list[str]) -> str:
    keys = {each.casefold() for each in taken}
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    if (free := next(each for each in names if each.casefold() not in keys)) != name:
        hint(f"there is a column {name!r} already, so the new one is {free!r}")
    return free


def _separator_for(path: Path, of_input: str) -> str:
    """The input's, which suits its owner's spreadsheet, unless the name rules that out."""
    suffix = path.suffix.lower()
    return "\t" if suffix == ".tsv" else "," if (suffix, of_input) == (".csv", "\t") else of_input


def journal_of(path: Path) -> Path:
    return Path(f"{path}.journal")


@contextmanager
def open_table_output(
    path: Path, source: TableInput, schema: Mapping[str, Any] | None
) -> Iterator[TableOutput]:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise KapitsaError(f"{path} would pass for another format: end its name with .csv or .tsv")
    if not os.path.lexists(path):  # as with any job, deleting the output is the way to start over
        remove_output(journal_of(path))
    with appending(path) as table, appending(journal_of(path)) as journal:
        yield (output := TableOutput(table, journal, source, schema))
    if output.cut_off:
        notice(f"{output.cut_off} replies were cut off by --max-tokens or the end of the context")
