"""Repairs for a conversation that a template would refuse, or would leave a part of out.

Each keeps all of the text. As far as it can, it changes a message in the same way whatever comes
after it, so that the start of a growing conversation stays in the prefix cache.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from kapitsa._chat.prompt.messages import Message, joined
from kapitsa._chat.reply.tool_calls import CallFormat, ToolCall

_FILLERS = {"user": "(Go on.)", "assistant": "(No reply.)"}
_AFTER_RESULTS = "If that is enough, give your answer in words."
_ID_LENGTH = 9  # which some templates demand


def _function(call: dict[str, Any]) -> dict[str, Any]:
    return _function(call["function"]) if "function" in call else call


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def with_instructions(messages: list[Message], text: str) -> list[Message]:
    """At the end of the first system message."""
    added = {"role": "system", "content": text}
    if messages[0]["role"] != "system":
        return [added, *messages]
    return [joined(messages[0], [messages[0], added]), *messages[1:]]


def with_short_ids(messages: list[Message]) -> list[Message]:
    def short(given: object) -> str:
        if isinstance(given, str) and len(given) == _ID_LENGTH and given.isalnum():
            return given
        unmarked = re.sub(r"\d{25}(?=[<\[])", "", ascii(given))  # see special_tokens.py
        return hashlib.sha256(unmarked.encode()).hexdigest()[:_ID_LENGTH]

    def changed(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [c | {"id": short(c.get("id"))} for c in calls]}
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id"))}
        return message

    return list(map(changed, messages))


def _steps(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, and if it has calls, the results that follow it."""
    at = 0
    while at < len(messages):
        end = at + 1
        while "tool_calls" in messages[at] and end < len(messages):
            if messages[end]["role"] != "tool":
                break
            end += 1
        yield messages[at], messages[at + 1 : end]
        at = end


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    split = []
    for message, results in _steps(messages):
        *calls, last = message.get("tool_calls") or [None]
        left = dict(enumerate(results))
        places: dict[str, list[int]] = {}  # by id, with the first one last
        for at, result in reversed(left.items()):
            places.setdefault(ascii(result.get("tool_call_id")), []).append(at)
        for call in calls:
            found = places.get(ascii(call.get("id"))) or places.get(ascii(None))
            own = [left.pop(found.pop())] if found else []
            split += [message | {"tool_calls": [call]}, *own]
            message = {"role": message["role"], "content": ""}
        split += [message | {"tool_calls": [last]} if calls else message, *left.values()]
    return split


def text_apart_from_calls(messages: list[Message]) -> list[Message]:
    split = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            split.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        split.append(message)
    return split


def text_as_reasoning(messages: list[Message]) -> list[Message]:
    """The text beside the calls since the last answer or question, for a template that takes it
    for the end of the model's turn. Such a template shows reasoning only there."""
    changed = list(messages)
    for at, message in reversed(list(enumerate(messages))):
        if message["role"] != "tool" and "tool_calls" not in message:
            break
        if "tool_calls" in message and message["content"]:
            texts = filter(None, (message.get("reasoning_content"), message["content"]))
            changed[at] = message | {
                "content": "",
                "reasoning_content": "\n\n".join(map(str, texts)),
            }
    return changed


def calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    def changed(message: Message) -> Message:
        functions = map(_function, message["tool_calls"])
        text = form.write([ToolCall(item["name"], item["arguments"]) for item in functions])
        return joined(_without(message, "tool_calls"), [message, {"content": text}])

    return [changed(message) if "tool_calls" in message else message for message in messages]


def _as_user(message: Message) -> Message:
    """In words, since a small model copies tags that it was not trained on."""
    lead = "The tool returned: " if message["role"] == "tool" else ""
    return {"role": "user", "content": lead + message["content"]}


def results_as_user(messages: list[Message]) -> list[Message]:
    """With a last line, without which a small model repeats its call."""
    changed: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda item: item["role"] == "tool"):
        if are_results:
            text = "\n\n".join(_as_user(result)["content"] for result in run)
            changed.append({"role": "user", "content": f"{text}\n{_AFTER_RESULTS}"})
        else:
            changed += run
    return changed


def alternating(messages: list[Message]) -> list[Message]:
    """The user and the assistant take turns, not counting a first system message, calls and their
    results. Any other role, and a result without a call, becomes the user's."""
    start = int(messages[0]["role"] == "system")
    ordered, due = [[message] for message in messages[:start]], "user"  # each list becomes one
    for message, results in _steps(messages[start:]):
        if message["role"] not in _FILLERS:
            message = _as_user(message)
        role, calling = message["role"], "tool_calls" in message
        if role == "assistant" and not (calling or message["content"]):
            continue
        if role != due and not calling and ordered and _is_plain(ordered[-1][0], role):
            ordered[-1].append(message)
            continue
        if role != due:
            ordered.append([{"role": due, "content": _FILLERS[due]}])
        ordered += [[item] for item in (message, *results)]
        due = "user" if role == "assistant" and not calling else "assistant"
    if len(ordered) == start:
        ordered.append([{"role": "user", "content": _FILLERS["user"]}])
    return [joined(run[0], run) for run in ordered]


def _is_plain(message: Message, role: str) -> bool:
    return message["role"] == role and "tool_calls" not in message


def reasoning_as(messages: list[Message], way: str) -> list[Message]:
    """`way` is a key of the message, or "parts". It comes last, since content may become a list."""

    def changed(message: Message, reasoning: str) -> Message:
        if way != "parts":
            return message | {way: reasoning}
        thinking = {"type": "thinking", "thinking": reasoning}
        return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}

    return [changed(m, text) if (text := m.get("reasoning_content")) else m for m in messages]


def skeleton(messages: list[Message]) -> tuple[list[Message], set[str]]:
    """The same conversation with a numbered word for each text and call, and those words."""
    words: set[str] = set()

    def word() -> str:
        words.add(text := f"probe{len(words)}x")
        return text

    def call(given: dict[str, Any]) -> dict[str, Any]:
        if "function" in given:
            return given | {"function": call(given["function"])}
        return given | {"arguments": {"key": word()}}

    def changed(message: Message) -> Message:
        message = message | {"content": message["content"] and word()}
        if message.get("reasoning_content"):
            message["reasoning_content"] = "."
        if "tool_calls" in message:
            message["tool_calls"] = list(map(call, message["tool_calls"]))
        return message

    return list(map(changed, messages)), words
