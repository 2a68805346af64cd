"""Finds a table's header and separator, and reads the rows below it."""

import csv
import difflib
import io
import itertools
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kapitsa._base.errors import KapitsaError
from kapitsa._batch.input_file import InputFile
from kapitsa._batch.rows import LONGEST_LINE
from kapitsa._batch.table.prompt import column_name

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # which no spreadsheet writes
_HEADER_ROWS = 50  # among which the header must be
_UNDECODED = re.compile("[\udc80-\udcff]")
_SHOWN_COLUMNS = 20


@dataclass(frozen=True)
class _Header:
    cells: list[str]
    separator: str
    first_line: int
    last_line: int
    suits_rows: bool  # its separator splits at least half of those below it, or it needs none

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.cells[: filled_width(self.cells)]]


def filled_width(cells: Sequence[str]) -> int:
    """Without the empty cells at the end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


class TableReader:
    """The header is the widest of the first rows that hold all the `wanted` names, under any
    separator. Unlike a guess from the punctuation, that is not misled by a title or by prose."""

    def __init__(self, file: InputFile, wanted: Sequence[str], encoding: str | None) -> None:
        self._file = file
        with file.opened() as data:
            self.encoding = encoding or json.detect_encoding(data.read(4))
        csv.field_size_limit(LONGEST_LINE)
        header = self._header = self._find_header(wanted)
        self.names, self.separator = header.names, header.separator
        self.width, self.header_line = len(header.cells), header.first_line
        self.places = {name: self._place_of(name) for name in wanted}
        # Spaces after a separator are a cell's own, unless the header has them too.
        as_saved = next(self._split(header.separator, header.first_line, False))[2]
        self._padded = any(cell.startswith(" ") for cell in as_saved[1:])

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each that is not empty, with the line at which it starts."""
        # A spreadsheet quotes only its own separator, which one column does not reveal.
        separator = self.separator if self.width > 1 else _NO_SEPARATOR
        rows = self._split(separator, self._header.last_line + 1, self._padded, strict=True)
        return ((line, cells) for line, _, cells in rows)

    def _lines(self) -> Iterator[str]:
        path, number = self._file.path, 0
        try:
            with self._file.opened() as data:
                text = io.TextIOWrapper(data, self.encoding, "surrogateescape")
                while line := text.readline(LONGEST_LINE + 1):
                    number += 1
                    self._file.check_unchanged()
                    if len(line) > LONGEST_LINE:
                        raise KapitsaError(
                            f"line {number} of {path} has over {LONGEST_LINE} characters"
                        )
                    if _UNDECODED.search(line):
                        raise self._undecodable(f"line {number} of {path}")
                    yield line.lstrip("\ufeff")
        except UnicodeError:
            raise self._undecodable(str(path)) from None
        except LookupError:
            raise KapitsaError(f"--encoding {self.encoding} is not a known encoding") from None

    def _undecodable(self, where: str) -> KapitsaError:
        return KapitsaError(
            f"{where} is not {self.encoding.upper().removesuffix('-SIG')} text: save the table as "
            '"CSV UTF-8", or name its code page, as in --encoding cp1252'
        )

    def _split(
        self, separator: str, first_line: int, padded: bool, strict: bool = False
    ) -> Iterator[tuple[int, int, list[str]]]:
        """Each row that is not empty, after its first line and its last."""
        lines = itertools.islice(self._lines(), first_line - 1, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=strict)
        start = first_line
        try:
            for cells in reader:
                end = first_line - 1 + reader.line_num
                if filled_width(cells):
                    yield start, end, cells
                start = end + 1
        except csv.Error as error:
            if strict:  # or else a stray quote could swallow the rows after it
                raise KapitsaError(
                    f"the row at line {start} of {self._file.path} has a stray or unclosed "
                    f'quote ({error}): put its cell in quotes, and write each " inside as ""'
                ) from None

    def _first_rows(self, separator: str) -> Iterator[_Header]:
        rows = list(itertools.islice(self._split(separator, 1, True), _HEADER_ROWS))
        are_split = [len(cells) > 1 for _, _, cells in rows]
        for at, (start, end, cells) in enumerate(rows):
            below = are_split[at + 1 :] or are_split
            suits_rows = len(cells) == 1 or 2 * sum(below) >= len(below)
            yield _Header(cells, separator, start, end, suits_rows)

    def _find_header(self, wanted: Sequence[str]) -> _Header:
        keys = {name.casefold() for name in wanted}

        def rank(row: _Header) -> tuple[int, ...]:
            found = keys & {name.casefold() for name in row.names}
            width = len(row.names) if found else min(len(row.names), 2)  # for the error alone
            return len(found), row.suits_rows or not found, width, -row.first_line, len(row.cells)

        rows = (row for separator in _SEPARATORS for row in self._first_rows(separator))
        if (header := max(rows, key=rank, default=None)) is None:
            raise KapitsaError(f"{self._file.path} has no rows")
        return header

    def _place_of(self, name: str) -> int:
        """Capitals count only where they tell two columns apart."""
        path, names = self._file.path, self.names
        places = [at for at, each in enumerate(names) if each == name]
        places = places or [
            at for at, each in enumerate(names) if each.casefold() == name.casefold()
        ]
        if len(places) > 1:
            raise KapitsaError(
                f"columns {places[0] + 1} and {places[1] + 1} of {path} are both called "
                f"{name!r}: rename one"
            )
        if not places:
            shown = ", ".join(map(reprlib.repr, names[:_SHOWN_COLUMNS]))
            close = difflib.get_close_matches(name, names, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "For a brace itself, write two."
            raise KapitsaError(
                f"{path} has no column {name!r}: line {self.header_line} has {shown}"
                f"{', ...' * (len(names) > _SHOWN_COLUMNS)}. {advice}"
            )
        return places[0]
