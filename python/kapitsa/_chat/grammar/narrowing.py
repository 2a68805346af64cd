"""Brings a JSON schema to one that llguidance can enforce.

A strict schema is only ever narrowed, so that a reply fits the original too. From any other, what
cannot be enforced is left out.
"""

import json
import re
from typing import Any

from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar import schema_limits
from kapitsa._chat.grammar.matcher import Grammar, GrammarLimitError
from kapitsa._chat.schemas import constraints_of, properties_of, referred

_ONE = ("items", "additionalProperties", "additionalItems")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_WITHOUT_EFFECT = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_FINITE_PATTERN = re.compile(r"\^[^*+]*\$")
_MOST_TRIALS = 2000  # of a millisecond each


def fault_of(checker: Grammar, schema: dict[str, Any]) -> str:
    """Why llguidance refuses it, or nothing."""
    return checker.fault(f"start: %json {json.dumps(schema)}")


class Narrowing:
    """For one schema. Its methods raise SchemaError, which names the keyword."""

    def __init__(self, checker: Grammar, strict: bool) -> None:
        self._checker, self._strict = checker, strict
        self._faults: dict[str, str] = {}
        self._followed: set[str] = set()  # references

    def of_keywords(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        kept = {k: v for k, v in schema.items() if k not in ("$schema", "x-guidance")}
        for key, value in list(kept.items()):
            if key in _ONE and isinstance(value, dict):
                kept[key] = self.of_keywords(value)
            elif key in _BY_NAME and isinstance(value, dict):
                kept[key] = {name: self.of_keywords(item) for name, item in value.items()}
            elif key == "anyOf" and isinstance(value, list):
                kept[key] = self._of_union(value)
            elif key in _LISTS and isinstance(value, list):
                kept[key] = [self.of_keywords(item) for item in value]
            elif key != "$ref" and constraints_of({key: value}) and self._fault({key: value}):
                # A format that nobody has defined is a note for the reader.
                if self._strict and key != "format" and (key, value) not in _WITHOUT_EFFECT:
                    raise SchemaError(f"{key} cannot be enforced: {json.dumps(value)[:100]}")
                del kept[key]
        return kept

    def _of_union(self, choices: list[Any]) -> list[Any]:
        """Without the choices that cannot be enforced, unless that leaves only null."""
        kept, refusal = [], None
        for choice in choices:
            try:
                kept.append(self.of_keywords(choice))
            except GrammarLimitError:
                raise
            except SchemaError as error:
                kept.append(False)  # in its place, since a reference may count on the order
                refusal = error
        if refusal and all(item in (False, {"type": "null"}) for item in kept):
            raise refusal
        return kept

    def close_dead_ends(self, schema: dict[str, Any]) -> None:
        """Changes in place what llguidance accepts, but would fail on in the middle of a reply."""
        waiting: list[Any] = [schema]
        while waiting:
            if isinstance(item := waiting.pop(), list):
                waiting += item
            elif isinstance(item, dict):
                waiting += [v for k, v in item.items() if k not in ("const", "enum")]
                patterns = item.get("patternProperties")
                if isinstance(patterns, dict) and item.get("additionalProperties") is False:
                    self._end_patterns(properties_of(item), patterns)
                if self._goes_round(item.get("$ref"), schema):
                    raise SchemaError(f"$ref leads only to itself: {item['$ref'][:100]}")

    def _goes_round(self, reference: object, root: dict[str, Any]) -> bool:
        path = set()
        while isinstance(reference, str) and reference not in self._followed:
            self._followed.add(reference)
            path.add(reference)
            target = referred(root, reference)
            reference = target.get("$ref") if isinstance(target, dict) else None
        return isinstance(reference, str) and reference in path

    def _end_patterns(self, properties: dict[str, Any], patterns: dict[str, Any]) -> None:
        """If every key that fits a pattern is a listed one, llguidance allows a comma that no key
        can follow. So a pattern of few keys is narrowed to the listed ones."""
        for pattern in list(filter(_FINITE_PATTERN.fullmatch, patterns)):
            keys = [k for k in properties if not self._fault({"const": k, "pattern": pattern})]
            for key in keys:
                properties[key] = {"allOf": [properties[key], patterns[pattern]]}
            if keys:
                del patterns[pattern]

    def _fault(self, schema: dict[str, Any]) -> str:
        if (key := json.dumps(schema)) not in self._faults:
            if len(self._faults) == _MOST_TRIALS:
                raise SchemaError("it has too many keywords to find those that can be enforced")
            try:  # the limits were not checked for definitions that nothing refers to
                schema_limits.fit(copy := json.loads(key))
                self._faults[key] = fault_of(self._checker, copy)
            except GrammarLimitError:
                raise
            except SchemaError as error:
                self._faults[key] = str(error)
        return self._faults[key]
