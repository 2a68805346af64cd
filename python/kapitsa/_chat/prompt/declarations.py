"""Tools as a model is shown them, where its template cannot do that alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kapitsa._chat.reply.tool_calls import CallFormat, Tool, ToolCall, as_json
from kapitsa._chat.schemas import alternatives, properties_of, required_of, values_of

_MOST_PARTS = 200  # of a schema with its references written out
_MOST_DEPTH = 6
_SHOWN = {"type", "description", "enum", "const", "properties", "required", "items"}
_MINOR = {"title", "$schema", "$defs", "definitions", "additionalProperties"}
_HIDDEN_NAMES = {"type", "description", "properties", "required", "nullable"}  # by some templates


def instructions(tools: Sequence[object]) -> str:
    """The generic form. Most models have met these tags in training."""
    listed = "\n".join(map(as_json, tools))
    return (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        "To call one, write its name and arguments as JSON between tags, exactly like this:\n"
        '<tool_call>\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call>\n'
        "Then stop, and you will be given its result. If you need no tool, just answer."
    )


def reminder(form: CallFormat) -> str:
    example = form.write([ToolCall("NAME", {"KEY": "VALUE"})])
    return f"When you need a tool, respond only with a call, written like this: {example}"


def simplified(tool: Tool) -> Tool:
    """For a template that words a schema itself, and knows only a plain one. If that loses
    anything, the description gets the whole schema."""
    plain = _Simplifier(tool.schema)
    schema = {"properties": {}, **plain.of(tool.schema, 0), "type": "object"}
    whole = f"The JSON schema of its arguments: {as_json(tool.schema)}" if plain.lossy else ""
    return replace(tool, description=f"{tool.description or ''} {whole}".strip(), schema=schema)


class _Simplifier:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._parts = 0
        self.lossy = False

    def of(self, schema: Any, depth: int) -> dict[str, Any]:
        self._parts += 1
        if self._parts > _MOST_PARTS or depth > _MOST_DEPTH:
            self.lossy = True
            return {"type": "object"}
        kinds = [k for k in alternatives(schema, self._root) if k.get("type") != "null"]
        self.lossy |= len(kinds) != 1
        kind = kinds[-1] if kinds else {}
        self.lossy |= bool(kind.keys() - _SHOWN - _MINOR)
        named = kind.get("type", "object" if "properties" in kind else "string")
        types = [t for t in (named if isinstance(named, list) else [named]) if t != "null"]
        self.lossy |= len(types) != 1
        plain: dict[str, Any] = {"type": str(types[0]) if types else "string"}
        for source in (kind, schema):
            if isinstance(source, dict) and isinstance(source.get("description"), str):
                plain["description"] = source["description"]
        if values := values_of(kind):
            words = [value for value in values if isinstance(value, str)]
            plain |= {"enum": words} if words else {}
            self.lossy |= words != values
        if plain["type"] == "array" and "items" in kind:
            plain["items"] = self.of(kind["items"], depth + 1)
        if plain["type"] == "object":
            properties = properties_of(kind)
            plain["properties"] = {key: self.of(v, depth + 1) for key, v in properties.items()}
            plain["required"] = [key for key in properties if key in required_of(kind)]
            self.lossy |= bool(properties.keys() & _HIDDEN_NAMES)
            self.lossy |= isinstance(kind.get("additionalProperties"), dict)
        return plain
