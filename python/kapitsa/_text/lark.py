"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping

from kapitsa._base import checks
from kapitsa._base.errors import SchemaError
from kapitsa._text import schema_limits

# With no limit on white space, a model that would rather not write JSON fills its reply with it.
_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}
_MOST_CHARACTERS = 1 << 22  # of a grammar, in which many rules may repeat a schema's definitions


def json_rule(schema: object, lenient: bool = False) -> str:
    """The body of a Lark rule. A keyword that cannot be enforced is an error, unless `lenient`."""
    if not isinstance(schema, Mapping):
        raise checks.wrong_type("json_schema", "a dict", schema)
    settings = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError):
        raise checks.wrong_type("json_schema", "made of JSON values", schema) from None
    if len(text) > schema_limits.MOST_CHARACTERS:
        raise SchemaError(f"the schema is larger than {schema_limits.MOST_CHARACTERS} characters")
    schema_limits.fit(copy := json.loads(text))
    return "%json " + json.dumps(copy | {"x-guidance": settings})


def json_grammar(schema: object) -> str:
    return f"start: {json_rule(schema)}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """A grammar that is being written. TEXT matches anything."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def add(self, body: str, lazy: bool = False) -> str:
        """Returns the rule's name."""
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise SchemaError(f"the tools' grammar is larger than {_MOST_CHARACTERS} characters")
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def text_until(self, end: str) -> str:
        return self.add(f"TEXT {quoted(end)}", lazy=True)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *self._lines])
