"""What a JSON schema says of a value. A schema from a client may be anything."""

import operator
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from kapitsa._chat.grammar.schema_limits import target_of

TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$comment", "$id", "$defs", "definitions"}
_BOUNDS = {
    "number": {
        "minimum": operator.ge,
        "maximum": operator.le,
        "exclusiveMinimum": operator.gt,
        "exclusiveMaximum": operator.lt,
    },
    "string": {"minLength": operator.ge, "maxLength": operator.le},
    "array": {"minItems": operator.ge, "maxItems": operator.le},
}
_MOST_STEPS = 100_000


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Mapping[str, Any]) -> set[str]:
    return {key for key in _listed(schema, "required") if isinstance(key, str)}


def constraints_of(schema: object) -> dict[str, Any]:
    """Its keywords, without those that only describe."""
    items = schema.items() if isinstance(schema, dict) else ()
    return {key: value for key, value in items if key not in _NOTES and not key.startswith("x-")}


def referred(root: Mapping[str, Any], reference: str) -> Any:
    """None unless it leads somewhere."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    return target_of(root, unquote(reference))


def alternatives(schema: object, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schemas that one leads to through references and unions, which may form a cycle."""
    found, waiting, seen = [], [schema], set()
    while waiting:
        item = waiting.pop()
        if not isinstance(item, dict) or id(item) in seen:
            continue
        seen.add(id(item))
        inner = [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(item, key)]
        if isinstance(reference := item.get("$ref"), str):
            inner.append(referred(root, reference))
        if not inner or "type" in item:
            found.append(item)
        waiting += inner
    return found


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def values_of(schema: Mapping[str, Any]) -> list[Any]:
    """The only ones that it allows, if it lists them."""
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def types_of(schemas: list[dict[str, Any]]) -> set[str]:
    """The JSON types that they name, with "number" for "integer"."""
    named = {str(name) for schema in schemas for name in _listed(schema, "type")}
    listed = {TYPE_NAMES[type(value)] for schema in schemas for value in values_of(schema)}
    return {"number" if name == "integer" else name for name in named} | listed


def fits(value: Any, root: Mapping[str, Any]) -> bool:
    """By types, listed values, bounds and the keys of objects. Patterns are not tried: a client's
    could take any time."""
    steps = iter(range(_MOST_STEPS))

    def check(value: Any, schema: Any) -> bool:
        next(steps)
        if not isinstance(schema, Mapping):
            return schema is not False
        inner = [(value, part) for part in _listed(schema, "allOf")] + _children(value, schema)
        if isinstance(reference := schema.get("$ref"), str):
            inner.append((value, referred(root, reference)))
        unions = filter(None, (_listed(schema, key) for key in ("anyOf", "oneOf")))
        return (
            _fits_itself(value, schema)
            and all(check(*pair) for pair in inner)
            and all(any(check(value, part) for part in union) for union in unions)
        )

    try:
        return check(value, root)
    except (StopIteration, RuntimeError):  # references that go round, or branch without end
        return False


def _children(value: Any, schema: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        other = True if "patternProperties" in schema else schema.get("additionalProperties")
        return [(item, properties_of(schema).get(key, other)) for key, item in value.items()]
    if isinstance(value, list):
        first, other = _listed(schema, "prefixItems"), schema.get("items")
        first, other = (other, True) if isinstance(other, list) else (first, other)
        return [(item, first[at] if at < len(first) else other) for at, item in enumerate(value)]
    return []


def _fits_itself(value: Any, schema: Mapping[str, Any]) -> bool:
    kind, named = TYPE_NAMES[type(value)], _listed(schema, "type")
    if (
        named
        and kind not in named
        and not (kind == "number" and "integer" in named and value % 1 == 0)
    ):
        return False
    listed = [(TYPE_NAMES[type(item)], item) for item in values_of(schema)]  # since True == 1
    if listed and (kind, value) not in listed:
        return False
    if kind == "object":
        return required_of(schema).issubset(value)
    return all(
        holds(value if kind == "number" else len(value), schema[key])
        for key, holds in _BOUNDS.get(kind, {}).items()
        if type(schema.get(key)) in (int, float)
    )


def in_schema_order(value: Any, schemas: list[Any], root: Mapping[str, Any]) -> Any:
    """With the keys of its objects as these schemas list them, which llguidance demands."""
    kinds = alternatives({"anyOf": schemas}, root)
    if isinstance(value, list):
        items = [
            item for k in kinds for key in ("items", "prefixItems") for item in _listed(k, key)
        ]
        return [in_schema_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    kinds.sort(key=lambda kind: len(value.keys() - properties_of(kind).keys()))
    listed = [key for kind in kinds for key in properties_of(kind) if key in value]
    return {
        key: in_schema_order(
            value[key],
            [properties_of(k).get(key, k.get("additionalProperties")) for k in kinds],
            root,
        )
        for key in dict.fromkeys([*listed, *value])
    }
