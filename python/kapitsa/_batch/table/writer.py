"""A row as the text of a table, in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Sequence

_FORMULA = r"[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]"  # the last four are their full-width forms
_CURRENCY = r"[$\u00a3\u00a5\u20ac\u20b9]"
_STARTS_FORMULA = re.compile(_FORMULA)
_NUMBER = re.compile(
    rf"[-+]({_CURRENCY}?[.,]?\d[\d.,' \u00a0\u202f]*(e[-+]?\d+)?(%|{_CURRENCY})?)?"
)
_SEPARATORS = re.compile("[,;\t]")


def as_text(cell: str) -> str:
    """A leading apostrophe is how spreadsheets mark text. A signed number needs none."""
    is_formula = _STARTS_FORMULA.match(cell) and not _NUMBER.fullmatch(cell.strip().lower())
    return f"'{cell}" if is_formula else cell


def encode_row(cells: Sequence[str], separator: str) -> bytes:
    # A spreadsheet may split at another separator than ours, but not inside quotes.
    pieces = (piece for cell in cells for piece in _SEPARATORS.split(cell)[1:])
    risky, text = any(as_text(piece) != piece for piece in pieces), io.StringIO()
    writer = csv.writer(
        text, delimiter=separator, quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL
    )
    writer.writerow(map(as_text, cells))
    return text.getvalue().encode(errors="backslashreplace")
