"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar import strict
from kapitsa._chat.grammar.matcher import OVER_BYTES, Grammar
from kapitsa._chat.tools import (
    Tool,
    alternatives,
    as_json,
    constraints_of,
    listed,
    properties_of,
    required_of,
    types_of,
    values_of,
)

TRACKED_KEYS = 64  # a rule's parameter has a bit for each key that has been given

_MOST_CHARACTERS = 1 << 22  # of a grammar, in which many rules may repeat a schema's definitions
_MOST_IN_RULES = 600_000  # of those, outside schemas; compiling that many takes about half a second
_MOST_DEPTH = 24
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_BOUNDS |= {"minLength", "maxLength", "pattern", "format"}
_ESCAPE = r'["\\\/bfnrt]|u[0-9a-fA-F]{4}'
_TERMINALS = rf"""
TEXT: /(?s:.*)/
SPACE: /[ \t\r\n]{{1,40}}/
STRING: /"([^"\\\x00-\x1F]|\\({_ESCAPE}))*"/
INTEGER: /-?(0|[1-9][0-9]{{0,199}})/
NUMBER: INTEGER /(\.[0-9]+)?([eE](-[0-9]{{1,3}}|\+?[0-2]?[0-9]{{1,2}}))?/
"""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unenforceable(tool: Tool, cause: object) -> SchemaError:
    return SchemaError(f"the schema of the strict tool {tool.name} cannot be used: {cause}")


class Rules:
    """A grammar that is being written."""

    def __init__(
        self, checker: Grammar, demanded: bool, tokens: Mapping[str, int] | None = None
    ) -> None:
        """A `demanded` text is one that the model has not begun by itself. It gets the usual layout
        and the usual tokens. Text cannot stand for the tags in `tokens`."""
        self.checker, self.demanded, self.tokens = checker, demanded, tokens or {}
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = self._in_rules = 0

    def spend(self, characters: int, in_rules: bool = True) -> None:
        self._size += characters
        self._in_rules += characters * in_rules
        if self._size > _MOST_CHARACTERS or self._in_rules > _MOST_IN_RULES:
            most = _MOST_CHARACTERS if self._size > _MOST_CHARACTERS else _MOST_IN_RULES
            raise SchemaError(f"the tools' grammar is larger than {most} characters")

    def new_name(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, head: str, choices: Iterable[str]) -> None:
        self._lines.append(line := f"{head}: {' | '.join(choices)}")
        self.spend(len(line), in_rules=": %json " not in line[:20])

    def add(self, *choices: str, kind: str = "rule", attributes: str = "") -> str:
        """Returns the name of a rule, or with the kind "TERMINAL" of a terminal."""
        if (key := (" | ".join(choices), kind + attributes)) not in self._names:
            self._names[key] = self.new_name(kind)
            self.define(self._names[key] + attributes, choices)
        return self._names[key]

    def shortest(self, terminal: str) -> str:
        return self.add(terminal, attributes="[lazy]")

    def space(self, usual: str) -> str:
        return "SPACE?" if not self.demanded else quoted(usual) if usual else ""

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.add(f"%json {json.dumps(schema)}")

    def answer(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return strict.enforceable(self.checker, schema)
        except SchemaError as error:
            raise SchemaError(f"the schema cannot be used: {error}") from None

    def grammar(self, start: str) -> str:
        options = f"%llguidance {json.dumps({'no_forcing': not self.demanded})}"
        return "\n".join([options, f"start: {start}", _TERMINALS, *self._lines])


def once(at: int, rule: str) -> str:
    """The end of a choice that gives the key with this number, and goes on with `rule`."""
    return f"{rule}::set_bit({at}) %if bit_clear({at})" if at < TRACKED_KEYS else f"{rule}::_"


def all_given(keys: int) -> str:
    return f"is_ones([0:{min(keys, TRACKED_KEYS)}])" if keys else "true"


class ObjectSyntax(NamedTuple):
    """In Lark."""

    open: str
    colon: str
    close: str
    key: Callable[[str], str]
    any_key: str


class Arguments:
    """The rules for one tool's arguments, as JSON. A form with another syntax overrides a part.

    A strict tool is held to all of its schema. Any other is held to its keys, in any order, and to
    their types and listed values, and in a demanded call to their bounds. What is unclear is free.
    """

    any_key, null = "STRING", '"null"'

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self.rules, self.tool, self.root = rules, tool, tool.schema | {"type": "object"}
        if tool.strict:
            try:
                self.root = strict.enforceable(rules.checker, self.root)
            except SchemaError as error:
                raise unenforceable(tool, error) from None
        self._known: dict[frozenset[int], str] = {}

    def key(self, key: str) -> str:
        return quoted(as_json(key))

    def syntax(self, depth: int) -> ObjectSyntax:
        """Of an object at this depth. That of the arguments themselves is 0."""
        return ObjectSyntax('"{"', '":"', '"}"', self.key, self.any_key)

    def string(self) -> str:
        return "STRING"

    def words(self, words: list[str]) -> str:
        return self._literals(words)

    def can_write(self, schema: Any) -> bool:
        """Whether these rules say all that a part of a strict schema does."""
        return False

    def whole(self) -> str:
        if self.tool.strict:
            return self.value([self.root]) or ""
        return self._object(alternatives([self.root], self.root), 0)

    def value(self, schemas: list[Any], depth: int = 0) -> str | None:
        """For a value that fits one of them. None if there is none."""
        if self.tool.strict and not (self.can_write(schemas[0]) and depth < _MOST_DEPTH):
            if schemas[0] is self.root:
                return self.rules.json(self.root)
            whole = strict.standalone(self.root, schemas[0])
            return None if self.rules.checker.schema_fault(whole) else self.rules.json(whole)
        kinds = alternatives(schemas, self.root)
        self.rules.spend(len(kinds))
        if depth >= _MOST_DEPTH or not all(map(types_of, kinds)):
            kinds = []
        if (key := frozenset(map(id, kinds))) not in self._known:
            name = self._known[key] = self.rules.new_name()  # first, since it may refer to itself
            self.rules.define(name, self._choices(kinds, depth + 1))
        return self._known[key]

    def _choices(self, kinds: list[dict[str, Any]], depth: int) -> list[str]:
        values = [value for kind in kinds for value in values_of(kind)]
        words = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        choices = [self.words(words)] if words else []
        choices += [self._literals(others)] if others else []
        choices += [self.null] if not kinds or "null" in types_of(*kinds) else []

        def of_type(name: str) -> list[dict[str, Any]]:
            return [k for k in kinds if name in types_of(k) and not values_of(k)] if kinds else [{}]

        choices += [self._scalar(kind, "string") for kind in of_type("string")]
        for kind in of_type("number"):
            choices.append(self._scalar(kind, "integer" if _is_whole(kind) else "number"))
        choices += ['"true"', '"false"'] if of_type("boolean") else []
        choices += [self._array(of_type("array"), depth)] if of_type("array") else []
        choices += [self._object(of_type("object"), depth)] if of_type("object") else []
        return list(dict.fromkeys(choices))

    def _literals(self, values: Sequence[object]) -> str:
        return self.rules.add(*(quoted(as_json(value)) for value in values), kind="TERMINAL")

    def _scalar(self, kind: dict[str, Any], name: str) -> str:
        usual = self.string() if name == "string" else name.upper()
        bounded = {key: kind[key] for key in sorted(kind.keys() & _BOUNDS)} | {"type": name}
        is_json = usual in ("STRING", "INTEGER", "NUMBER")
        if not (self.rules.demanded and is_json and len(bounded) > 1):
            return usual
        return usual if self.rules.checker.schema_fault(bounded) else self.rules.json(bounded)

    def _array(self, kinds: list[dict[str, Any]], depth: int) -> str:
        items = [item for k in kinds for key in ("items", "prefixItems") for item in listed(k, key)]
        known = all(isinstance(k.get("items"), dict) or self.tool.strict for k in kinds)
        if (item := self.value(items if known else [{}], depth)) is None:
            return '"[" "]"'
        least, most = 0, ""
        if self.rules.demanded and len(kinds) == 1:
            low, high = (kinds[0].get(key) for key in ("minItems", "maxItems"))
            least = low if type(low) is int and 0 <= low <= 100 else 0
            most = str(high - 1) if type(high) is int and max(least, 1) <= high <= 100 else ""
        more = "" if most == "0" else f'("," SPACE? {item} SPACE?){{{max(least - 1, 0)},{most}}}'
        return f'"[" SPACE? ({item} SPACE? {more}){"" if least else "?"} "]"'

    def keys(
        self, kinds: list[dict[str, Any]], depth: int
    ) -> tuple[dict[str, list[Any]], int, Any]:
        """For an object of these kinds: the schemas of its keys, how many of the first keys are
        required, and the schema of any other key, which is False if there may be none."""
        shapes = [kind for kind in kinds if "properties" in kind] or kinds
        required = set.intersection(*map(required_of, shapes))
        schemas: dict[str, list[Any]] = {key: [] for key in sorted(required)}
        for shape in shapes:
            for key, schema in properties_of(shape).items():
                if schema is not False:
                    schemas.setdefault(key, []).append(schema)
        # A tool may take no arguments, but an object with no properties is meant to have some.
        is_open = not (schemas.keys() - required or any(map(properties_of, shapes)))
        is_open &= depth > 0 or not any("properties" in shape for shape in shapes)
        others = [shape.get("additionalProperties", is_open) for shape in shapes]
        others += [True for shape in shapes if "patternProperties" in shape]
        others = [other for other in others if other is not False]
        other = others[0] if len(others) == 1 else bool(others)
        return {key: found or [True] for key, found in schemas.items()}, len(required), other

    def _object(self, kinds: list[dict[str, Any]], depth: int) -> str:
        schemas, required, other = self.keys(kinds, depth)
        opening, colon, closing, write_key, any_key = self.syntax(depth)
        some, rest = self.rules.new_name(), self.rules.new_name()
        choices = []
        for at, (key, own) in enumerate(schemas.items()):
            if (value := self.value(own, depth)) is not None:
                choices.append(
                    f"{write_key(key)} SPACE? {colon} SPACE? {value} SPACE? {once(at, rest)}"
                )
            elif at < required:
                raise unenforceable(self.tool, f"no value fits {key}")
        more = (
            f"not({all_given(len(schemas))})"
            if len(choices) == len(schemas) <= TRACKED_KEYS
            else "true"
        )
        if other is not False and (value := self.value([other], depth)):
            listed_keys = " | ".join(map(write_key, schemas))
            key = f"({any_key}) & ~({listed_keys})" if schemas else any_key
            entry = f"{self.rules.add(key, kind='TERMINAL')} SPACE? {colon} SPACE? {value} SPACE?"
            if not choices:
                return f'{opening} SPACE? ({entry} ("," SPACE? {entry})*)? {closing}'
            choices, more = [*choices, f"{entry} {rest}::_"], "true"
        if not choices:
            return f"{opening} SPACE? {closing}"
        self.rules.define(f"{some}::_", choices)
        ending = f"{closing} %if {all_given(required)}"
        self.rules.define(f"{rest}::_", [f'"," SPACE? {some}::_ %if {more}', ending])
        empty = "" if required else f" | {closing}"
        return f"{opening} SPACE? ({some}::0x0{empty})"


def _is_whole(kind: Mapping[str, Any]) -> bool:
    return "integer" in listed(kind, "type") and "number" not in listed(kind, "type")


def is_plain_object(schema: Any) -> bool:
    """Whether it says only which keys there are, and which of them are required."""
    said = constraints_of(schema)
    return (
        not said.keys() - {"type", "properties", "required", "additionalProperties"}
        and said.get("type", "object") == "object"
        and len(required_of(said)) <= TRACKED_KEYS
    )


def fits(tool: Tool, arguments: dict[str, Any]) -> bool:
    """Whether a demanded call could have had these arguments. It waits for llguidance."""
    rules = Rules(Grammar(OVER_BYTES), demanded=True)
    try:
        text = as_json(strict.in_schema_order(arguments, [tool.schema], tool.schema))
        return rules.checker.accepts(rules.grammar(Arguments(rules, tool).whole()), text)
    except (SchemaError, RecursionError):
        return False
