"""Tools and schemas as Python callers give them: functions, classes and dicts."""

import dataclasses
import datetime
import enum
import inspect
import json
import pathlib
import re
import types
import typing
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._chat.grammar.strict import schema_text
from kapitsa._chat.tools import NAME, Tool, ToolSet

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS = {datetime.date: "date", datetime.datetime: "date-time", uuid.UUID: "uuid"}
_FORMATS |= {pathlib.Path: "path"}
_ARGUMENTS = re.compile(r"^(?:Args|Arguments|Parameters):\n((?: .*\n?|\n)*)", re.M)
_ARGUMENT = re.compile(r"^( +)(\w+)(?: \(.*?\))?: *(.*(?:\n\1 .*)*)", re.M)


def schema_of(name: str, given: Any) -> dict[str, Any]:
    """A copy of a dict, or the schema of a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except Exception as error:  # pydantic is not ours to import
            raise KapitsaError(f"{name} has no JSON schema: {one_line(error)}") from None
    schema: dict[str, Any] = json.loads(schema_text(given, name))
    return schema


def tool_set(tools: object, choice: object, parallel: object) -> ToolSet:
    given = checks.items("tools", () if tools is None else tools)
    offered = tuple(_tool(f"tools[{at}]", tool) for at, tool in enumerate(given))
    mode = checks.text("tool_choice", "auto" if choice is None else choice)
    several = parallel is None or checks.flag("parallel_tool_calls", parallel)
    named = None if mode in ("auto", "none", "required") else mode
    return ToolSet() if mode == "none" else ToolSet(offered, mode != "auto", named, several)


def _tool(place: str, given: Any) -> Tool:
    if callable(given):
        given = _declaration(place, given)
    if isinstance(given, Mapping):
        given = given.get("function", given)
    if not isinstance(given, Mapping):
        raise checks.wrong_type(place, "a function or a dict", given)
    if not isinstance(name := given.get("name"), str) or not NAME.fullmatch(name):
        raise checks.wrong_type(f"the name of {place}", "letters, digits and _.:/-", name)
    if (description := given.get("description")) is not None:
        checks.text(f"the description of {place}", description)
    schema = given.get("parameters") or given.get("input_schema") or Tool(name).schema
    strict = checks.flag(f"strict in {place}", given.get("strict") or False)
    return Tool(name, description, schema_of(f"the parameters of {place}", schema), strict)


def _declaration(place: str, function: Callable[..., object]) -> dict[str, Any]:
    """The docstring describes it, and a section "Args:" in that describes its arguments."""
    named = getattr(function, "func", function)  # of a functools.partial
    doc = inspect.cleandoc(named.__doc__ or "")
    listed = "".join(_ARGUMENTS.findall(doc))
    notes = {key: " ".join(note.split()) for _, key, note in _ARGUMENT.findall(listed)}
    try:
        writer = _SchemaWriter()
        is_model = hasattr(function, "model_json_schema")
        schema = writer.of_type(function) if is_model else writer.of_signature(function, notes)
    except (NameError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise KapitsaError(f"cannot describe the arguments of {place}: {one_line(error)}") from None
    return {
        "name": getattr(named, "__name__", type(named).__name__),
        "description": _ARGUMENTS.sub("", doc).strip() or None,
        "parameters": schema | ({"$defs": writer.definitions} if writer.definitions else {}),
    }


def _is_field(value: object) -> bool:
    """Whether it is what pydantic's Field gives."""
    return hasattr(value, "is_required") and hasattr(value, "description")


def _described(*notes: Any) -> dict[str, str]:
    texts = (note.description if _is_field(note) else note for note in notes)
    return next(({"description": text} for text in texts if isinstance(text, str)), {})


class _SchemaWriter:
    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}

    def of_signature(self, function: Any, notes: Mapping[str, str]) -> dict[str, Any]:
        """What a functools.partial has bound is the caller's choice, and not the model's."""
        properties, required = {}, []
        bound, named = getattr(function, "keywords", {}), getattr(function, "func", function)
        names = vars(inspect.getmodule(inspect.unwrap(named)) or types)
        for key, parameter in inspect.signature(function).parameters.items():
            if key in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            # One by one, since the return type may be a name that only a type checker knows.
            holder = types.SimpleNamespace(__annotations__={key: parameter.annotation})
            hint = typing.get_type_hints(holder, names, include_extras=True)[key]
            field = parameter.default if _is_field(parameter.default) else None
            properties[key] = self.of_type(hint) | _described(notes.get(key), field)
            if parameter.default is parameter.empty or (field and field.is_required()):
                required.append(key)
        return {"type": "object", "properties": properties, "required": required}

    def of_type(self, hint: Any) -> dict[str, Any]:
        origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint in (Any, object, inspect.Parameter.empty):
            return {}
        if origin is typing.Annotated:
            return self.of_type(inner[0]) | _described(*inner[1:])
        if isinstance(hint, typing.NewType):
            return self.of_type(hint.__supertype__)
        if hint in _FORMATS:
            return {"type": "string", "format": _FORMATS[hint]}
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": list(map(self.of_type, inner))}
        if origin is typing.Literal or isinstance(hint, enum.EnumMeta):
            values = [getattr(value, "value", value) for value in inner or hint]
            kinds = {_SCALARS.get(type(value)) for value in values}
            return ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": values}
        if hint in _SCALARS:
            return {"type": _SCALARS[hint]}
        if hasattr(hint, "model_json_schema"):
            schema: dict[str, Any] = hint.model_json_schema()
            self.definitions |= schema.pop("$defs", {})
            return schema
        if dataclasses.is_dataclass(hint):
            return self.of_signature(hint, {})
        if typing.is_typeddict(hint):
            properties = {k: self.of_type(v) for k, v in typing.get_type_hints(hint).items()}
            required = [key for key in properties if key in hint.__required_keys__]
            return {"type": "object", "properties": properties, "required": required}
        if origin is tuple and inner and ... not in inner:
            sizes = dict.fromkeys(("minItems", "maxItems"), len(inner))
            return {"type": "array", "prefixItems": list(map(self.of_type, inner)), **sizes}
        if isinstance(origin, type) and issubclass(origin, Mapping):
            others = {"additionalProperties": self.of_type(inner[1])} if inner else {}
            return {"type": "object"} | others
        if isinstance(origin, type) and issubclass(origin, Iterable) and origin is not bytes:
            return {"type": "array"} | ({"items": self.of_type(inner[0])} if inner else {})
        raise TypeError(f"JSON has no type for {hint!r}")
