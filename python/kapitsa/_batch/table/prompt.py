"""A prompt with the names of columns in braces."""

import re
import unicodedata
from collections.abc import Mapping

from kapitsa._base.errors import KapitsaError

# Not str.format, for which a name such as "No. 1" or "2024" means something else.
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def plain(cell: str) -> str:
    """The same however it was padded, and however its accents and spaces were stored."""
    return unicodedata.normalize("NFC", cell.strip()).replace("\u00a0", " ")


def column_name(cell: str) -> str:
    """A heading may be wrapped over several lines."""
    return " ".join(plain(cell).split())


class RowPrompt:
    def __init__(self, text: str) -> None:
        self._text = text
        named = (column_name(match[1]) for match in _BRACES.finditer(text) if match[1])
        self.columns = [name for name in dict.fromkeys(named) if name]
        if not self.columns:
            raise KapitsaError('--prompt must name a column in braces, as in "Where is {city}?"')

    def filled(self, cells: Mapping[str, str]) -> str:
        """In one pass, so that braces in a cell stay as they are."""

        def replacement(match: re.Match[str]) -> str:
            return cells.get(column_name(match[1]), match[0]) if match[1] else match[0][0]

        return _BRACES.sub(replacement, self._text)
