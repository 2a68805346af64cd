"""Turns whatever a client holds in its history into text and calls that a template can show.

An agent sends its whole history with each request, so one refusal would end its work for good.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from kapitsa._protocol.endpoint import Json
from kapitsa._protocol.fields import ApiError, Fields, checked, parse_json, refuse, shown

_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text") | {"refusal": "refusal"}
_MEDIA = {
    "An image": ("image", "image_url", "input_image", "computer_screenshot"),
    "A recording": ("audio", "audio_url", "input_audio"),
    "A video": ("video", "video_url", "input_video"),
    "A file": ("file", "input_file", "base64", "container_upload"),
}
_UNREADABLE = ("type", "id", "signature", "cache_control", "citations", "media_type", "mimeType")


class History:
    """The messages of one request."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._media: list[str] = []  # where a note stands for them
        self._question: list[str] = []  # the places of the newest question's parts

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
        self._question = [part.path("type") for part in listed]

    def text_of(self, part: Fields) -> str | None:
        """None if it holds nothing to read."""
        kind = part.get("type", str) or "text"
        if isinstance(text := part.peek(_TEXT_KEYS.get(kind, "text")), str):
            return text
        if kind in _TEXT_KEYS and part.tolerance.strict:
            part.need(_TEXT_KEYS[kind], str)
        complaint = f"is {shown(kind)}, which the model cannot take as it is"
        part.tolerance.overlook(part.path("type"), complaint, "reduced to text")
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
            self._media.append(path)
            yield f"[{medium} was left out here: this model reads only text.]"
        elif "redacted" not in str(value.get("type")):
            for key, item in value.items():
                if not (key in _UNREADABLE or key.endswith("_id") or key.startswith("encrypted")):
                    yield from self._texts(item, path)

    def finished(self, field: str) -> list[Json]:
        if not self.messages:
            refuse(field, "must have at least one message")
        media = set(self._media)
        for place in filter(media.__contains__, self._question):  # whose answer would mislead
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
    if isinstance(content, dict) and not fields.tolerance.strict and _are_parts([content]):
        content = [content]
    elif not isinstance(content, str | None) and not _are_parts(content):
        if fields.tolerance.strict:
            refuse(fields.path(key), "must be a string or a list of parts")
        content = json.dumps(content, ensure_ascii=False)
    listed = [content] if isinstance(content, str) else content or []
    fields.offer(key, [{"type": "text", "text": p} if isinstance(p, str) else p for p in listed])
    return fields.children(key)


def _are_parts(content: object) -> bool:
    return isinstance(content, Sequence) and all(
        isinstance(part, str)
        or (isinstance(part, dict) and isinstance(part.get("type", part.get("text")), str))
        for part in content
    )


def tool_call(fields: Fields, call_id: str | None, key: str, namespace: str | None = None) -> Json:
    """`fields` has its name, and its arguments under `key`."""
    name = fields.need("name", str) if fields.tolerance.strict else fields.get("name", str)
    name = f"{namespace}.{name}" if namespace else name or "unnamed"
    function = {"name": name, "arguments": _arguments(fields, key)}
    return {"id": call_id, "type": "function", "function": function}


def custom_call(fields: Fields, call_id: str | None, namespace: str | None = None) -> Json:
    fields.offer("text", {"input": fields.get("input", str) or ""})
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
        fields.tolerance.overlook(fields.path(key), "is not a JSON object", "shown as a string")
        return {"invalid_arguments": given}
