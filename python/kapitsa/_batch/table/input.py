"""Makes a chat request of each row of a table."""

import hashlib
import json
from collections.abc import Iterator

from kapitsa._batch.input_file import InputFile
from kapitsa._batch.rows import Row, check_some_are_valid
from kapitsa._batch.table.prompt import RowPrompt, plain
from kapitsa._batch.table.reader import TableReader, filled_width


class TableInput:
    """It is read as a stream: to count its rows, to answer them, and to copy them to the output."""

    def __init__(
        self, file: InputFile, prompt: RowPrompt, system: str | None, encoding: str | None
    ) -> None:
        self.reader = TableReader(file, prompt.columns, encoding)
        self._prompt = prompt
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.columns = list(self.reader.names)  # with "" for each further one that holds anything
        self.count, digest = 0, hashlib.sha256(json.dumps(self.columns).encode())
        for self.count, (line, cells) in enumerate(self.reader.rows(), 1):  # noqa: B020
            row, width = self._row(self.count, line, cells), filled_width(cells)
            digest.update(json.dumps([cells[:width], row.body]).encode())
            self.columns += [""] * (min(width, self.reader.width) - len(self.columns))
        self.digest = digest.hexdigest()[:16]
        check_some_are_valid(file.path, self.rows())

    def rows(self) -> Iterator[Row]:
        for number, (line, cells) in enumerate(self.reader.rows(), 1):
            yield self._row(number, line, cells)

    def _row(self, number: int, line: int, cells: list[str]) -> Row:
        custom_id = f"row-{number}"
        if fault := self._fault(cells):
            return Row(number, line, custom_id, fault=fault)
        values = {name: plain(cells[at]) for name, at in self.reader.places.items()}
        messages = [*self._opening, {"role": "user", "content": self._prompt.filled(values)}]
        body = json.dumps({"messages": messages})
        return Row(number, line, custom_id, "/v1/chat/completions", body)

    def _fault(self, cells: list[str]) -> str | None:
        reader = self.reader
        if len(cells) > reader.width and filled_width(cells) > len(reader.names):
            return (
                f"the row has {filled_width(cells)} cells and the header {len(reader.names)}: "
                f"a cell that holds {reader.separator!r} needs quotes"
            )
        for name, at in reader.places.items():
            if at >= len(cells):
                return f"the row ends before its cell for {name!r}"
        if not any(cells[at].strip() for at in reader.places.values()):
            return f"the row has nothing in {' or '.join(map(repr, reader.places))}"
        return None
