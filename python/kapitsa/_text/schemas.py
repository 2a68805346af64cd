"""What a JSON schema says of a value's type. A schema from a client may be anything."""

from collections.abc import Mapping
from typing import Any

TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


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
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            inner.append(target)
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
