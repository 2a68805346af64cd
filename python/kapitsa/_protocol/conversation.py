"""Reads a request's messages and tools, in whatever shape a client holds them.

An agent sends its whole history with each request, so one refusal would end its work for good.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from kapitsa import KapitsaError
from kapitsa._chat.tools import NAME, Tool, ToolSet
from kapitsa._protocol import custom_tools
from kapitsa._protocol.fields import ApiError, Fields, Json, checked, parse_json, refuse, shown

_TOOL_KINDS = ("function", "custom")
_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text") | {"refusal": "refusal"}
_MEDIA = {
    "An image": ("image", "image_url", "input_image", "computer_screenshot"),
    "A recording": ("audio", "audio_url", "input_audio"),
    "A video": ("video", "video_url", "input_video"),
    "A file": ("file", "input_file", "base64", "container_upload"),
}
_KEYED_MEDIA = ("image_url", "audio_url", "input_audio", "video_url")
_UNREADABLE = ("type", "id", "signature", "cache_control", "citations", "media_type", "mimeType")


class History:
    """The messages of one request."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._media: dict[str, None] = {}  # where a note stands for them
        self._question: list[str] = []  # the places of the newest question's parts
        self._checked = 0  # how many of those are known to be media

    def add(self, role: str, content: str, **more: object) -> None:
        given = {key: value for key, value in more.items() if value}
        self.messages.append({"role": role, "content": content, **given})

    def text(self, fields: Fields, key: str, separator: str = "\n\n", role: str = "") -> str:
        listed = parts(fields, key)
        if role == "user":
            self.set_question(listed)
        texts = map(self.text_of, listed)
        return separator.join(text for text in texts if text is not None)

    def set_question(self, listed: list[Fields]) -> None:
        """A message of pictures alone belongs to the one right after it. One with words does not,
        so that its sender can go on after the refusal."""
        follows = bool(self.messages) and self.messages[-1]["role"] == "user"
        if not (follows and self._question_is_media()):
            self._question, self._checked = [], 0
        self._question += [part.path("type") for part in listed if part.peek("text") != ""]

    def _question_is_media(self) -> bool:
        unchecked, self._checked = self._question[self._checked :], len(self._question)
        return all(place in self._media for place in unchecked)

    def add_to_question(self, part: Fields) -> None:
        self._question.append(part.path("type"))

    def attach_images(self, place: str) -> str:
        """To the newest question, beside its parts. Returns their note."""
        self._question.append(place)
        return self._note("An image", place)

    def _note(self, medium: str, place: str) -> str:
        self._media[place] = None
        return f"[{medium} was left out here: this model reads only text.]"

    def text_of(self, part: Fields) -> str | None:
        """None if it holds nothing to read."""
        kind = part.get("type", str) or "text"
        if isinstance(text := part.peek(_TEXT_KEYS.get(kind, "text")), str):
            return text
        if kind in _TEXT_KEYS and part.strict:
            part.need(_TEXT_KEYS[kind], str)
        complaint = f"is {shown(kind)}, which the model cannot take as it is"
        part.warn(part.path("type"), complaint, "reduced to text")
        return "\n".join(self._texts(part.rest() | {"type": kind}, part.path("type"))) or None

    def _texts(self, value: Any, path: str) -> Iterator[str]:
        """Every string that a person could read, from a block of any shape."""
        if isinstance(value, list):
            for item in value:
                yield from self._texts(item, path)
        elif not isinstance(value, dict):
            if isinstance(value, str) and not value.startswith("data:"):
                yield value
            elif type(value) in (int, float):
                yield str(value)
        elif medium := _medium(value):
            yield self._note(medium, path)
        elif "redacted" not in str(value.get("type")):
            for key, item in value.items():
                if not (key in _UNREADABLE or key.endswith("_id") or key.startswith("encrypted")):
                    yield from self._texts(item, path)

    def finished(self, field: str) -> list[Json]:
        if not self.messages:
            refuse(field, "must have at least one message")
        turns = [m["role"] for m in self.messages if m["role"] not in ("system", "developer")]
        question = self._media if turns == ["user"] else self._question
        for place in filter(self._media.__contains__, question):  # whose answer would mislead
            refuse(place, "must be text: the model cannot read images, audio or files")
        return self.messages

    def take_opening(self) -> str:
        """Removes a last message of the assistant's, for the model to continue."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or "tool_calls" in last:
            return ""
        return str(self.messages.pop()["content"])


def _medium(block: Json) -> str | None:
    source = block.get("source")
    if "blob" in block or (isinstance(source, dict) and source.get("type") in ("url", "file")):
        return "An image" if block.get("type") == "image" else "A file"
    return next((name for name, kinds in _MEDIA.items() if block.get("type") in kinds), None)


def parts(fields: Fields, key: str) -> list[Fields]:
    """Content is a list of parts, or a string that stands for one. A tool's result may also be the
    value that the tool returned, which becomes its JSON."""
    content = fields.take(key)
    if not isinstance(content, str | None) and not _are_parts(content):
        fields.warn(fields.path(key), "is not a string or a list of parts", "read as one")
        content = [content] if _are_parts([content]) else json.dumps(content, ensure_ascii=False)
    listed = [content] if isinstance(content, str) else content or []
    fields.setdefault(key, list(map(_typed, listed)))
    return fields.children(key)


def _typed(part: Any) -> Any:
    """Some servers take a picture's type from its key."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and "type" not in part:
        return next(({"type": key} | part for key in _KEYED_MEDIA if key in part), part)
    return part


def _are_parts(content: object) -> bool:
    return isinstance(content, Sequence) and all(
        isinstance(part, dict) and isinstance(part.get("type", part.get("text")), str)
        for part in map(_typed, content)
    )


def tool_call(fields: Fields, call_id: str | None, key: str, namespace: str | None = None) -> Json:
    """`fields` has its name, and its arguments under `key`."""
    name = fields.need("name", str) if fields.strict else fields.get("name", str)
    name = _qualified(namespace, name or "unnamed")
    function = {"name": name, "arguments": _arguments(fields, key)}
    return {"id": call_id, "type": "function", "function": function}


def custom_call(fields: Fields, call_id: str | None, namespace: str | None = None) -> Json:
    fields.setdefault("text", {"input": fields.get("input", str) or ""})
    return tool_call(fields, call_id, "text", namespace)


def _arguments(fields: Fields, key: str) -> Json:
    """What is no JSON object, such as arguments that were cut off, is kept as one string."""
    value = given = fields.take(key) or {}
    try:
        for _ in range(2):  # some clients encode them twice
            if isinstance(value, str):
                value = parse_json(value.encode(errors="replace").strip() or b"{}", mend=True)
        return checked(key, {} if value is None else value, dict)
    except ApiError:
        fields.warn(fields.path(key), "is not a JSON object", "shown as a string")
        return {"invalid_arguments": given}


class Tools:
    """Collects the tools that a request offers, and applies its choice among them."""

    def __init__(self) -> None:
        self.namespaces: dict[str, str] = {}  # by the name that the model sees
        self.custom: dict[str, custom_tools.CustomTool] = {}  # likewise
        self.searches = False  # the client runs a search for further tools
        self.withdrawn: set[str] = set()  # by the history
        self.repeats = False  # the history may define a tool again, and then the latest stands
        self._tools: list[Tool] = []

    def add_openai(self, fields: Fields, namespace: str = "") -> list[str]:
        """Returns the names. Chat nests a tool under the name of its type, and responses do not."""
        kind, before = fields.get("type", str) or "function", len(self._tools)
        if kind == "namespace":
            name = fields.need("name", str)
            for inner in fields.children("tools"):
                self.add_openai(inner, name)
        elif kind == "tool_search" and fields.peek("execution") == "client":
            fields.setdefault("name", kind)
            self._add(fields, "parameters")
            self.searches = True
        elif kind in _TOOL_KINDS:
            fields = fields.child(kind) if kind in fields else fields
            custom = custom_tools.CustomTool(fields) if kind == "custom" else None
            self._add(fields, "parameters", namespace, custom)
        else:
            _leave_out(fields, kind)
        return [tool.name for tool in self._tools[before:]]

    def add_anthropic(self, fields: Fields) -> None:
        """Their own types run on their servers, or have a schema that only their models know."""
        if (kind := fields.get("type", str) or "custom") == "custom" or "input_schema" in fields:
            self._add(fields, "input_schema")
        else:
            _leave_out(fields, kind)

    def _add(
        self,
        fields: Fields,
        key: str,
        namespace: str = "",
        custom: custom_tools.CustomTool | None = None,
    ) -> None:
        name = _qualified(namespace, fields.need("name", str))
        if not all(map(NAME.fullmatch, (name.removeprefix(f"{namespace}."), namespace or "_"))):
            refuse(fields.path("name"), f"must be letters, digits and _.:/-, not {shown(name)}")
        if namespace:
            self.namespaces[name] = namespace
        if custom is not None:
            self.custom[name] = custom
            return self._tools.append(
                Tool(name, custom.description.strip() or None, custom_tools.SCHEMA)
            )
        strict = bool(fields.get("strict", bool))
        if not strict and not isinstance(fields.peek(key), dict | None):  # as PHP writes {}
            fields.warn(fields.path(key), "is not an object")
            fields.ignore(key)
        schema = fields.get(key, dict) or Tool(name).schema
        return self._tools.append(Tool(name, fields.get("description", str), schema, strict))

    def choose_openai(self, body: Fields) -> ToolSet:
        parallel = body.get("parallel_tool_calls", bool) is not False
        if not isinstance(body.peek("tool_choice"), dict):
            mode = body.take("tool_choice") or "auto"
            if mode not in ("auto", "required", "any", "none"):
                refuse("tool_choice", "must be auto, required, none or a function")
            return self.choose(mode, parallel)
        choice = body.child("tool_choice")
        if choice.peek("type") != "allowed_tools":
            return self.choose("required", False, named=_name_of(choice))
        allowed = choice.child("allowed_tools") if "allowed_tools" in choice else choice
        mode = allowed.choice("mode", "auto", "required", default="auto")
        own = (f for f in allowed.children("tools") if f.peek("type") in (None, *_TOOL_KINDS))
        return self.choose(mode, parallel, allowed=set(map(_name_of, own)))

    def choose(
        self, mode: str, parallel: bool, named: str | None = None, allowed: set[str] | None = None
    ) -> ToolSet:
        latest = {tool.name: tool for tool in self._tools}.values() if self.repeats else self._tools
        tools = [tool for tool in latest if tool.name not in self.withdrawn]
        for name in sorted((allowed or set()) - {tool.name for tool in tools}):
            refuse("tool_choice", f"allows {shown(name)}, which is not among the tools")
        tools = [tool for tool in tools if allowed is None or tool.name in allowed]
        try:
            return (
                ToolSet()
                if mode == "none"
                else ToolSet(tuple(tools), mode != "auto", named, parallel)
            )
        except KapitsaError as error:  # whose message starts with the field
            raise ApiError(str(error), field=str(error).partition(" ")[0]) from None


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _name_of(choice: Fields) -> str:
    kind = choice.choice("type", *_TOOL_KINDS, default="function")
    named = choice.child(kind) if kind in choice else choice
    return _qualified(named.get("namespace", str), named.need("name", str))


def _leave_out(tool: Fields, kind: str) -> None:
    tool.warn(
        tool.path("type"), f"is {shown(kind)}, a hosted tool that this server lacks", "left out"
    )
