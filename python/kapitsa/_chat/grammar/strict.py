"""Brings a schema that must hold to one that llguidance can enforce, or refuses it.

It is only ever narrowed, so that a reply fits the original too.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar.matcher import Grammar, GrammarLimitError
from kapitsa._chat.tools import alternatives, constraints_of, listed, properties_of, referred

MOST_CHARACTERS = 1 << 19
MOST_PROPERTIES = 1000  # of one object; the time to compile it grows with their square
MOST_MULTIPLE = 10**5  # without its decimal point; the automaton has a state for each remainder

_MOST_ENTRIES = dict.fromkeys(("properties", "required", "const"), MOST_PROPERTIES)
_MOST_ENTRIES["patternProperties"] = 100
_WIDEST_BOUND = 2**63 - 1024  # the last double below 2**63
_ONLY_AT_ROOT = ("$id", "id", "x-guidance")
_MERGED = {"$ref", "anyOf", "oneOf"}  # with the keywords beside them
_HOLD_NUMBERS = {"multipleOf", "properties", "additionalProperties", "items", "prefixItems"}
# With no limit on white space, a model that would rather not write JSON fills its reply with it.
_LAYOUT = {"x-guidance": {"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}}
_ONE = ("items", "additionalProperties", "additionalItems")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_WITHOUT_EFFECT = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_FINITE_PATTERN = re.compile(r"\^[^*+]*\$")


def schema_text(schema: object, name: str = "json_schema") -> str:
    if not isinstance(schema, Mapping):
        raise checks.wrong_type(name, "a dict", schema)
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError):
        raise checks.wrong_type(name, "made of JSON values", schema) from None
    return text


def enforceable(checker: Grammar, given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with llguidance's settings in it. A SchemaError names the limit or the keyword."""
    if len(text := schema_text(given)) > MOST_CHARACTERS:
        raise SchemaError(f"it is larger than {MOST_CHARACTERS} characters")
    schema: dict[str, Any] = json.loads(text)
    parts = list(_parts(schema))
    _check_multiples(parts)
    for part in parts:
        _check_entries(part)
        _narrow_bounds(part)
        _close_patterns(checker, part)
    _check_references(schema, parts)
    if checker.schema_fault(schema | _LAYOUT):
        try:
            schema = _enforceable_keywords(checker, schema)
        except RecursionError:
            raise SchemaError("it is too deep to find the keywords that can be enforced") from None
        if fault := checker.schema_fault(schema | _LAYOUT):
            raise SchemaError(fault)
    return schema | _LAYOUT


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    """It and the schemas that are written inside it."""
    waiting = [schema]
    while waiting:
        if isinstance(item := waiting.pop(), list):
            waiting += item
        elif isinstance(item, dict):
            yield item
            for key, inner in item.items():
                if key not in ("const", "enum", "default", "examples"):
                    by_name = key in _BY_NAME and isinstance(inner, dict)
                    waiting += inner.values() if by_name else [inner]


def _check_entries(part: dict[str, Any]) -> None:
    for key, most in _MOST_ENTRIES.items():
        if isinstance(part.get(key), dict | list) and len(part[key]) > most:
            raise SchemaError(f"it has more than {most} entries in one {key}")


def _narrow_bounds(part: dict[str, Any]) -> None:
    for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        outwards = -1 if "inimum" in key else 1  # only a move inwards keeps the schema true
        if isinstance(bound := part.get(key), int | float) and outwards * bound > _WIDEST_BOUND:
            part[key] = outwards * _WIDEST_BOUND


def _check_multiples(parts: list[dict[str, Any]]) -> None:
    """Where schemas are merged, any of them may have to hold at once."""
    merges = any(
        part.keys() & {"allOf", "patternProperties"}
        or (part.keys() & _MERGED and part.keys() & _HOLD_NUMBERS)
        for part in parts
    )
    common = 1
    for multiple in (p["multipleOf"] for p in parts if type(p.get("multipleOf")) in (int, float)):
        exact = abs(Decimal(repr(multiple)))
        digits = int(exact.scaleb(-min(0, int(exact.normalize().as_tuple().exponent)))) or 1
        if (common := math.lcm(common if merges else 1, digits)) > MOST_MULTIPLE:
            raise SchemaError(f"its multipleOf comes to more than {MOST_MULTIPLE}")


def _close_patterns(checker: Grammar, part: dict[str, Any]) -> None:
    """If every key that fits a pattern is a listed one, llguidance allows a comma that no key can
    follow. So a pattern of few keys is narrowed to the listed ones."""
    patterns, properties = part.get("patternProperties"), properties_of(part)
    if isinstance(patterns, dict) and part.get("additionalProperties") is False:
        for pattern in list(filter(_FINITE_PATTERN.fullmatch, patterns)):
            fit = [
                k for k in properties if not checker.schema_fault({"const": k, "pattern": pattern})
            ]
            for key in fit:
                properties[key] = {"allOf": [properties[key], patterns[pattern]]}
            if fit:
                del patterns[pattern]


def _check_references(root: dict[str, Any], parts: list[dict[str, Any]]) -> None:
    """llguidance takes a circle of them, and then fails in the middle of a reply."""
    followed = set()
    for part in parts:
        reference, path = part.get("$ref"), set()
        while isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            path.add(reference)
            target = referred(root, reference)
            reference = target.get("$ref") if isinstance(target, dict) else None
        if isinstance(reference, str) and reference in path:
            raise SchemaError(f"$ref leads only to itself: {reference[:100]}")


def _enforceable_keywords(checker: Grammar, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if k not in ("$schema", "x-guidance")}
    for key, value in list(kept.items()):
        if key in _ONE and isinstance(value, dict):
            kept[key] = _enforceable_keywords(checker, value)
        elif key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: _enforceable_keywords(checker, item) for name, item in value.items()}
        elif key == "anyOf" and isinstance(value, list):
            kept[key] = _enforceable_choices(checker, value)
        elif key in _LISTS and isinstance(value, list):
            kept[key] = [_enforceable_keywords(checker, item) for item in value]
        elif key != "$ref" and constraints_of({key: value}) and checker.schema_fault({key: value}):
            # A format that nobody has defined is a note for the reader.
            if key != "format" and (key, value) not in _WITHOUT_EFFECT:
                raise SchemaError(f"{key} cannot be enforced: {json.dumps(value)[:100]}")
            del kept[key]
    return kept


def _enforceable_choices(checker: Grammar, choices: list[Any]) -> list[Any]:
    """Without those that cannot be enforced, unless that leaves only null."""
    kept, refusal = [], None
    for choice in choices:
        try:
            kept.append(_enforceable_keywords(checker, choice))
        except GrammarLimitError:
            raise
        except SchemaError as error:
            kept.append(False)  # in its place, since a reference may count on the order
            refusal = error
    if refusal and all(item in (False, {"type": "null"}) for item in kept):
        raise refusal
    return kept


def standalone(root: dict[str, Any], part: Any, place: str = "root") -> dict[str, Any]:
    """A schema inside one that `enforceable` gave, with all that its references may lead to."""

    def moved(schema: object) -> Any:
        """As JSON, since inside a string a quote would be escaped."""
        text = json.dumps(schema).replace('"$ref": "#/', f'"$ref": "#/$defs/{place}/')
        return json.loads(text.replace('"$ref": "#"', f'"$ref": "#/$defs/{place}"'))

    if part is root:
        part = {key: root[key] for key in root if key not in _ONLY_AT_ROOT}
    if '"$ref"' not in json.dumps(part):
        return {"allOf": [part]} | _LAYOUT
    text = json.dumps(root)
    everything = '"$ref": "#"' in text or '"$anchor"' in text
    kept = {k: v for k, v in root.items() if everything or f'"#/{k}' in text or k == "$defs"}
    kept = {key: kept[key] for key in kept if key not in _ONLY_AT_ROOT}
    return {"allOf": [moved(part)], "$defs": {place: moved(kept)}} | _LAYOUT


def in_schema_order(value: Any, schemas: list[Any], root: Mapping[str, Any]) -> Any:
    """With the keys of its objects as these schemas list them, which llguidance demands."""
    kinds = alternatives(schemas, root)
    if isinstance(value, list):
        items = [item for k in kinds for key in ("items", "prefixItems") for item in listed(k, key)]
        return [in_schema_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    kinds.sort(key=lambda kind: len(value.keys() - properties_of(kind).keys()))
    ordered = {}
    for key in dict.fromkeys([*(k for kind in kinds for k in properties_of(kind)), *value]):
        if key in value:
            inner = [properties_of(k).get(key, k.get("additionalProperties")) for k in kinds]
            ordered[key] = in_schema_order(value[key], inner, root)
    return ordered
