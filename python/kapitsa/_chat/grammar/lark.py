"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from llguidance import regex_to_lark

from kapitsa._base import checks
from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar import schema_limits
from kapitsa._chat.grammar.matcher import Grammar, Grammars
from kapitsa._chat.grammar.narrowing import Narrowing, fault_of
from kapitsa._chat.schemas import properties_of, required_of

# With no limit on white space, a model that would rather not write JSON fills its reply with it.
_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}
_MOST_CHARACTERS = 1 << 22  # of a grammar, in which many rules may repeat a schema's definitions
_ONLY_AT_ROOT = {"$id", "id", "x-guidance"}


class _Tool(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def schema(self) -> dict[str, Any]: ...
    @property
    def strict(self) -> bool: ...


def _within_limits(schema: object) -> dict[str, Any]:
    """A copy."""
    if not isinstance(schema, Mapping):
        raise checks.wrong_type("json_schema", "a dict", schema)
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError):
        raise checks.wrong_type("json_schema", "made of JSON values", schema) from None
    if len(text) > schema_limits.MOST_CHARACTERS:
        raise SchemaError(f"the schema is larger than {schema_limits.MOST_CHARACTERS} characters")
    copy: dict[str, Any] = json.loads(text)
    schema_limits.fit(copy)
    return copy


def _settings(strict: bool) -> dict[str, Any]:
    return {"x-guidance": _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}}


def _enforceable(checker: Grammar, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
    """With llguidance's settings in it. The schema is a copy that is within the limits."""
    settings, narrowing = _settings(strict), Narrowing(checker, strict)
    narrowing.close_dead_ends(schema)
    if fault_of(checker, schema | settings):
        try:
            schema = narrowing.of_keywords(schema)
        except RecursionError:
            raise SchemaError("it is too deep to find the keywords that can be enforced") from None
        if fault := fault_of(checker, schema | settings):
            raise SchemaError(fault)
    return schema | settings


def unenforceable(tool: str, cause: object) -> SchemaError:
    return SchemaError(f"the schema of the strict tool {tool} cannot be used: {cause}")


def enforceable_answer(checker: Grammar, schema: object) -> dict[str, Any]:
    """What can be neither enforced nor narrowed is an error."""
    copy = _within_limits(schema)
    try:
        return _enforceable(checker, copy, strict=True)
    except SchemaError as error:
        raise SchemaError(f"the schema cannot be used: {error}") from None


def json_rule(checker: Grammar, schema: object) -> str:
    """The body of a Lark rule."""
    return "%json " + json.dumps(enforceable_answer(checker, schema))


def json_grammar(grammars: Grammars, schema: object, opening: str = "") -> Grammar:
    """`opening` is the text before the JSON."""
    start = f"start: {quoted(opening) if opening else ''} answer\nanswer: "
    key = (opening, json.dumps(_within_limits(schema)))
    return grammars.compiled(key, lambda checker: start + json_rule(checker, schema))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def searching(pattern: str) -> str:
    """A terminal for texts in which a schema's pattern is found."""
    inner = pattern.removeprefix("^")
    ends = inner.endswith("$") and (len(inner) - len(inner[:-1].rstrip("\\"))) % 2 == 1
    before, after = ("" if fixed else "(?s:.*)" for fixed in (inner != pattern, ends))
    return f"/{before}(?:{regex_to_lark(inner[:-1] if ends else inner, 'dw')}){after}/"


def _moved(schema: object, place: str = "root") -> str:
    """As JSON, for when its root is one of $defs. Inside a string, a quote would be escaped."""
    text = json.dumps(schema).replace('"$ref": "#/', f'"$ref": "#/$defs/{place}/')
    return text.replace('"$ref": "#"', f'"$ref": "#/$defs/{place}"')


def _referable(root: dict[str, Any]) -> dict[str, Any]:
    """Those of its keywords that a reference may lead to."""
    text = json.dumps(root)
    everything = '"$ref": "#"' in text or '"$anchor"' in text
    kept = {key for key in root if everything or f'"#/{key}' in text or key == "$defs"}
    return {key: root[key] for key in root if key in kept - _ONLY_AT_ROOT}


class Rules:
    """A grammar that is being written. TEXT matches anything."""

    def __init__(self, checker: Grammar) -> None:
        self.checker = checker
        self._lines: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}
        self._size = 0

    def add(self, body: str, lazy: bool = False) -> str:
        """Returns the rule's name."""
        if (body, lazy) not in self._names:
            self._size += len(body)
            if self._size > _MOST_CHARACTERS:
                raise SchemaError(
                    f"the tools' grammar is larger than {_MOST_CHARACTERS} characters"
                )
            name = self._names[body, lazy] = f"rule{len(self._lines)}"
            self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return self._names[body, lazy]

    def any_of(self, bodies: Iterable[str]) -> str:
        return self.add(" | ".join(bodies))

    def text_until(self, end: str) -> str:
        return self.add(f"TEXT {quoted(end)}", lazy=True)

    def enforceable(self, tool: _Tool) -> dict[str, Any]:
        """Its schema, as far as the grammar holds a call to it."""
        try:
            schema = _within_limits(tool.schema | {"type": "object"})
        except SchemaError as error:
            raise SchemaError(f"in the tool {tool.name}, {error}") from None
        try:
            return _enforceable(self.checker, schema, tool.strict)
        except SchemaError as error:
            if tool.strict:
                raise unenforceable(tool.name, error) from None
        keys = {"properties": dict.fromkeys(properties_of(schema), True)}
        return _enforceable(
            self.checker, {"type": "object", "required": sorted(required_of(schema))} | keys, False
        )

    def arguments(self, tool: _Tool) -> str:
        return self.add("%json " + json.dumps(self.enforceable(tool)))

    def part(self, root: dict[str, Any], schema: Any) -> str | None:
        """For a schema inside one that `enforceable` gave. None if no value fits it."""
        if schema is root:
            return self.add("%json " + json.dumps(root))
        whole = {"allOf": [json.loads(text := _moved(schema))], "x-guidance": root["x-guidance"]}
        if '"$ref"' in text:
            whole["$defs"] = {"root": json.loads(_moved(_referable(root)))}
        body = "%json " + json.dumps(whole)
        return (
            self.add(body)
            if (body, False) in self._names or not fault_of(self.checker, whole)
            else None
        )

    def json_with(self, outer: dict[str, Any], schemas: Mapping[str, dict[str, Any]]) -> str:
        """`outer` refers to these enforceable schemas as #/$defs/NAME."""
        inner = {
            name: json.loads(_moved({k: schema[k] for k in schema if k not in _ONLY_AT_ROOT}, name))
            for name, schema in schemas.items()
        }
        return self.add("%json " + json.dumps(outer | {"$defs": inner} | _settings(strict=False)))

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *self._lines])
