"""Collects the tools that a request offers, and applies its choice among them."""

import dataclasses
from collections.abc import Collection

from kapitsa._chat.reply.tool_calls import Tool
from kapitsa._protocol import custom_tools
from kapitsa._protocol.endpoint import ApiRequest
from kapitsa._protocol.fields import Fields, refuse, shown
from kapitsa._protocol.tools import ToolUse, read_tool

_KINDS = ("function", "custom")


class Toolbox:
    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.namespaces: dict[str, str] = {}  # by the name that the model sees
        self.withdrawn: set[str] = set()  # by the history
        self.repeats = False  # the history may define a tool again, and then the latest stands
        self._custom: dict[str, custom_tools.CustomTool] = {}

    def add_openai(self, fields: Fields, namespace: str = "") -> None:
        """Chat completions nest a tool under the name of its type, and responses do not."""
        kind = fields.get("type", str) or "function"
        if kind == "namespace":
            name = fields.need("name", str)
            for inner in fields.children("tools"):
                self.add_openai(inner, name)
        elif kind in _KINDS:
            self._add(kind, fields, namespace)
        else:
            _leave_out(fields, kind)

    def _add(self, kind: str, fields: Fields, namespace: str) -> None:
        fields = fields.child(kind) if kind in fields else fields
        custom = custom_tools.CustomTool(fields) if kind == "custom" else None
        tool = read_tool(fields, "parameters")
        if namespace:
            tool = dataclasses.replace(tool, name=_qualified(namespace, tool.name))
            self.namespaces[tool.name] = namespace
        if custom is not None:
            self._custom[tool.name] = custom
            tool = Tool(tool.name, custom.description.strip() or None, custom_tools.SCHEMA, False)
        self.tools.append(tool)

    def add_anthropic(self, fields: Fields) -> None:
        """Their own types run on their servers, or have a schema that only their models know."""
        if (kind := fields.get("type", str) or "custom") == "custom" or "input_schema" in fields:
            self.tools.append(read_tool(fields, "input_schema"))
        else:
            _leave_out(fields, kind)

    def choose_openai(self, body: Fields, request: ApiRequest) -> None:
        parallel = body.get("parallel_tool_calls", bool) is not False
        if not isinstance(body.peek("tool_choice"), dict):
            mode = body.take("tool_choice") or "auto"
            if mode not in ("auto", "required", "any", "none"):
                refuse("tool_choice", "must be auto, required, none or a function")
            return self.choose(request, mode, parallel)
        choice = body.child("tool_choice")
        if choice.peek("type") != "allowed_tools":
            return self.choose(request, "required", False, named=_name_of(choice))
        allowed = choice.child("allowed_tools") if "allowed_tools" in choice else choice
        mode = allowed.choice("mode", "auto", "required", default="auto")
        own = (f for f in allowed.children("tools") if f.peek("type") in (None, *_KINDS))
        return self.choose(request, mode, parallel, allowed=[_name_of(fields) for fields in own])

    def choose(
        self,
        request: ApiRequest,
        mode: str,
        parallel: bool,
        named: str | None = None,
        allowed: Collection[str] | None = None,
    ) -> None:
        tools = (
            list({tool.name: tool for tool in self.tools}.values()) if self.repeats else self.tools
        )
        tools, names = (
            [tool for tool in tools if tool.name not in self.withdrawn],
            set(allowed or ()),
        )
        for name in sorted(names - {tool.name for tool in tools}):
            refuse("tool_choice", f"allows {shown(name)}, which is not among the tools")
        if allowed is not None:
            tools = [tool for tool in tools if tool.name in names]
        if mode != "none":
            request.tools = ToolUse(tuple(tools), mode != "auto", named, parallel)
            request.custom_tools = self._custom


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _name_of(choice: Fields) -> str:
    kind = choice.choice("type", *_KINDS, default="function")
    named = choice.child(kind) if kind in choice else choice
    return _qualified(named.get("namespace", str), named.need("name", str))


def _leave_out(tool: Fields, kind: str) -> None:
    complaint = f"is {shown(kind)}, a hosted tool that this server lacks"
    tool.tolerance.overlook(tool.path("type"), complaint, "left out")
