"""Tools, their calls, and what their JSON schemas say. A client's schema may be anything."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from kapitsa._base.errors import KapitsaError

NAME = re.compile(r"[\w.:/-]{1,128}")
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


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    schema: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        function = {"name": self.name, **described, "parameters": self.schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    """What a model asks its caller to run. Calls that differ only in their ids are equal."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class ToolSet:
    """The tools that a request offers, and its choice among them."""

    tools: tuple[Tool, ...] = ()
    required: bool = False
    named: str | None = None  # the only one that may be called
    parallel: bool = True

    def __post_init__(self) -> None:
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise KapitsaError("tools must have different names")
        if self.named is not None and not self.allowed:
            raise KapitsaError(
                f"tool_choice names {self.named[:128]!r}, which is not among the tools"
            )
        if self.required and not self.tools:
            raise KapitsaError("tool_choice demands a call, but there are no tools")

    @cached_property
    def allowed(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools if self.named in (None, tool.name)}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Mapping[str, Any]) -> set[str]:
    return {key for key in listed(schema, "required") if isinstance(key, str)}


def values_of(schema: Mapping[str, Any]) -> list[Any]:
    """The only ones that it allows, if it lists them."""
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def constraints_of(schema: object) -> dict[str, Any]:
    """Its keywords, without those that only describe."""
    items = schema.items() if isinstance(schema, dict) else ()
    return {key: value for key, value in items if key not in _NOTES and not key.startswith("x-")}


def types_of(*schemas: Mapping[str, Any]) -> set[str]:
    """The JSON types that they name or imply, with "number" for "integer"."""
    types = set()
    for schema in schemas:
        named = {"number" if name == "integer" else str(name) for name in listed(schema, "type")}
        own = {TYPE_NAMES[type(value)] for value in values_of(schema)} or named
        own = own or ({"object"} if "properties" in schema else set())
        types |= own | ({"null"} if own and schema.get("nullable") is True else set())
    return types & set(TYPE_NAMES.values())


def referred(root: object, reference: str) -> Any:
    """None unless it leads somewhere."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(root):
            root = root[int(step)]
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root.get(key) if isinstance(root, dict) else None
    return root


def alternatives(schemas: list[Any], root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schemas that these lead to through references and unions, which may form a cycle."""
    found, waiting, seen = [], list(schemas), set()
    while waiting:
        item = waiting.pop()
        if not isinstance(item, dict) or id(item) in seen:
            continue
        seen.add(id(item))
        inner = [part for key in ("anyOf", "oneOf", "allOf") for part in listed(item, key)]
        if isinstance(reference := item.get("$ref"), str):
            inner.append(referred(root, reference))
        if not inner or "type" in item or "properties" in item:
            found.append(item)
        waiting += inner
    return found
