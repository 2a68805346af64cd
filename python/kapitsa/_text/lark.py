"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping

from kapitsa._base import checks

# With no limit on white space, a model that would rather not write JSON fills its reply with it.
_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}


def json_rule(schema: object, lenient: bool = False) -> str:
    """The body of a Lark rule. A keyword that cannot be enforced is an error, unless `lenient`."""
    if not isinstance(schema, Mapping):
        raise checks.wrong_type("json_schema", "a dict", schema)
    settings = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": settings}, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise checks.wrong_type("json_schema", "made of JSON values", schema) from None


def json_grammar(schema: object) -> str:
    return f"start: {json_rule(schema)}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """A grammar that is being written. TEXT matches anything."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, body: str, lazy: bool = False) -> str:
        """Returns the rule's name."""
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def text_until(self, end: str) -> str:
        return self.add(f"TEXT {quoted(end)}", lazy=True)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *self._lines])
