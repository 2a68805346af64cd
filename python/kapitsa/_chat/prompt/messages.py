"""Messages as clients write them, brought into the shape that chat templates expect."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from kapitsa._base import checks

Message = dict[str, Any]


def checked_message(name: str, message: object) -> Message:
    """Its content is one string, and the arguments of its tool calls are dicts."""
    if not isinstance(message, Mapping):
        raise checks.wrong_type(name, "a dict with a role and content", message)
    checks.text(f"the role of {name}", message.get("role"))
    checked = dict(message)
    if calls := checked.pop("tool_calls", None):
        listed = checks.items(f"the tool_calls of {name}", calls)
        checked["tool_calls"] = [_call(f"a tool call of {name}", call) for call in listed]
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text_part(name, part) for part in content)
    elif content is None and calls:
        content = ""
    return checked | {"content": checks.text(f"the content of {name}", content)}


def _text_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise checks.wrong_type(f"each part of {name}", "of type 'text'", part)
    return checks.text(f"the text of each part of {name}", part.get("text"))


def _call(name: str, call: object) -> dict[str, Any]:
    """Templates drop arguments that come as a JSON string, or quote them twice."""
    if not isinstance(call, Mapping):
        raise checks.wrong_type(name, "a dict", call)
    if "function" in call:
        return {**call, "function": _call(name, call["function"])}
    checks.text(f"the name of {name}", call.get("name"))
    arguments = given = call.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise checks.wrong_type(f"the arguments of {name}", "a JSON object", given)
    return {**call, "arguments": arguments}


def fold_system_messages(messages: list[Message], keep_first: bool) -> list[Message]:
    """For a template that takes one system message, at the start, or none.

    Those at the start become one. A later one becomes the user's text where it stands, since moving
    it to the front would change the start of the prompt, and so lose all of the prefix cache.
    """
    folded: list[Message] = []
    waiting: list[Message] = []
    for is_system, group in itertools.groupby(messages, lambda item: item["role"] == "system"):
        run = list(group)
        if is_system and keep_first and not folded:
            folded.append(joined(run[0], run))
        elif is_system:
            waiting = run
        else:
            if waiting and run[0]["role"] == "user":
                run[0] = joined(run[0], [*waiting, run[0]])
            elif waiting:
                _append_as_user(folded, waiting)
            folded += run
            waiting = []
    if waiting:
        _append_as_user(folded, waiting)
    return folded


def _append_as_user(messages: list[Message], added: list[Message]) -> None:
    if messages and messages[-1]["role"] == "user":
        messages[-1] = joined(messages[-1], [messages[-1], *added])
    else:
        messages.append(joined({"role": "user"}, added))


def joined(base: Message, parts: list[Message]) -> Message:
    return base | {"content": "\n\n".join(part["content"] for part in parts if part["content"])}
