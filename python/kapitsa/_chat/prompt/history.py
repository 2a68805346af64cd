"""Checks a conversation, and repairs what a template would refuse or leave out of it.

Each repair keeps all of the text. As far as it can, it changes a message in the same way whatever
comes after it, so that the start of a growing conversation stays in the prefix cache.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.sandbox import LimitError
from kapitsa._chat.reply.form import CallForm
from kapitsa._chat.tools import ToolCall

Message = dict[str, Any]
Run = Callable[[list[Message], Mapping[str, object]], str]

USER, ASSISTANT, SYSTEM = (
    {"role": role, "content": "."} for role in ("user", "assistant", "system")
)
_WORD = re.compile(r"probe\d+x")
_REASONING_WAYS = ("reasoning_content", "thinking", "reasoning", "parts")
_FILLERS = {"user": "(Go on.)", "assistant": "(No reply.)"}
_AFTER_RESULTS = "If that is enough, give your answer in words."
_ID_LENGTH = 9  # which some templates demand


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
        unmarked = re.sub(r"\d{25}(?=[<\[])", "", ascii(given))  # see SpecialTokens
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


def calls_as_text(messages: list[Message], form: CallForm) -> list[Message]:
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


def as_one_question(messages: list[Message]) -> list[Message]:
    """A transcript, for a template that shows only one turn or only the user's."""
    lines = [{"content": f"{m['role'].capitalize()}: {m['content']}"} for m in messages]
    return [joined({"role": "user"}, lines)]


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


def _calling(*ids: str, text: str = "") -> list[Message]:
    """An assistant's message with calls, and their results."""
    function = {"name": "f", "arguments": {}}
    calls = [{"id": name, "type": "function", "function": function} for name in ids]
    results = [{"role": "tool", "tool_call_id": name, "content": "."} for name in ids]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


_CALLING = _calling("a" * 9)
_TURNS = [USER, ASSISTANT, USER, ASSISTANT, USER]


class Capabilities:
    """What one template can show, with tools or without. It is found by giving the template small
    conversations of numbered words."""

    def __init__(self, run: Run, options: Mapping[str, object], form: CallForm) -> None:
        self._run, self._options, self._form = run, options, form

    def repaired(self, messages: list[Message], own_calls: bool) -> list[Message]:
        """Changes only what the template would refuse or drop. Without `own_calls`, the template's
        way of writing calls is not the one that the model is being taught."""
        repaired = self._repair_tools(self._repair_system(messages), own_calls)
        safe = _is_usual(repaired) and (len(repaired) <= 2 or self._keeps_turns)
        if not safe and not self._keeps(*repaired):
            plain = results_as_user(calls_as_text(messages, self._form))
            repairs = [
                alternating(self._repair_system(repaired)),
                alternating(self._repair_system(plain)),
                alternating(fold_system_messages(plain, keep_first=False)),
            ]
            if self._drops_turns:
                repairs.append(as_one_question(plain))
            repaired = next((repair for repair in repairs if self._keeps(*repair)), repaired)
        if any(message.get("reasoning_content") for message in repaired):
            return reasoning_as(repaired, self._reasoning_way)
        return repaired

    def _repair_system(self, messages: list[Message]) -> list[Message]:
        places = [at for at, message in enumerate(messages) if message["role"] == "system"]
        if not places:
            return messages
        keep_first = self._keeps_first_system and (
            messages[-1]["role"] in ("user", "system") or self._keeps_system_after_answer
        )
        if keep_first if places == [0] else self._keeps_any_system:
            return messages
        return fold_system_messages(messages, keep_first)

    def _repair_tools(self, messages: list[Message], own_calls: bool) -> list[Message]:
        if not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            return messages
        if not (own_calls and self._keeps_calls):
            messages = calls_as_text(messages, self._form)
            known = own_calls and self._keeps_results
            return messages if known else results_as_user(messages)
        if not self._keeps_own_results:
            return results_as_user(messages)
        if not self._keeps_any_id:
            messages = with_short_ids(messages)
        if self._text_ends_turn:
            messages = text_as_reasoning(messages)
        if not self._keeps_text_beside_calls:
            messages = text_apart_from_calls(messages)
        return messages if self._keeps_parallel_calls else one_call_a_turn(messages)

    def text_of(self, messages: list[Message], **options: object) -> str | None:
        """None if the template refuses them."""
        try:
            return self._run(messages, {**self._options, **options})
        except KapitsaError as error:
            if isinstance(error.__context__, LimitError):
                raise
        return None

    def _keeps(self, *messages: Message) -> bool:
        probe, words = skeleton(list(messages))
        if any(message.get("reasoning_content") for message in probe):
            probe = reasoning_as(probe, self._reasoning_way)
        return (text := self.text_of(probe)) is not None and words <= set(_WORD.findall(text))

    @cached_property
    def _keeps_turns(self) -> bool:
        return self._keeps(*_TURNS)

    @cached_property
    def _drops_turns(self) -> bool:
        """Without a word. One that refuses them has a message of its own for the user."""
        return not self._keeps_turns and self.text_of(_TURNS) is not None

    @cached_property
    def _keeps_first_system(self) -> bool:
        return self._keeps(SYSTEM, USER)

    @cached_property
    def _keeps_system_after_answer(self) -> bool:
        """Some show it only inside a last message from the user."""
        return self._keeps(SYSTEM, USER, ASSISTANT) or not self._keeps(USER, ASSISTANT)

    @cached_property
    def _keeps_any_system(self) -> bool:
        return self._keeps(SYSTEM, SYSTEM, USER, ASSISTANT, SYSTEM, USER)

    @cached_property
    def _keeps_calls(self) -> bool:
        return self._keeps_own_results or self._keeps(USER, _CALLING[0])

    @cached_property
    def _keeps_own_results(self) -> bool:
        return self._keeps(USER, *_CALLING)

    @cached_property
    def _keeps_results(self) -> bool:
        return self._keeps(USER, ASSISTANT, _CALLING[-1])

    @cached_property
    def _keeps_any_id(self) -> bool:
        return self._keeps(USER, *_calling("call_1"))

    @cached_property
    def _keeps_parallel_calls(self) -> bool:
        return self._keeps(USER, *_calling("a" * 9, "b" * 9))

    @cached_property
    def _keeps_text_beside_calls(self) -> bool:
        return self._keeps(USER, *_calling("a" * 9, text="."), ASSISTANT, USER)

    @cached_property
    def _text_ends_turn(self) -> bool:
        """Some write it after the results, and some refuse it beside reasoning."""
        call, result = _calling("a" * 9, text="probe0x")
        thinking = [USER, call | {"reasoning_content": "probe1x"}, result | {"content": "probe2x"}]
        text = self.text_of(reasoning_as(thinking, self._reasoning_way))
        return (
            text is None or text.find("probe0x") > text.find("probe2x") > text.find("probe1x") > 0
        )

    @cached_property
    def _reasoning_way(self) -> str:
        probe = [USER, _CALLING[0] | {"reasoning_content": "probe0x"}, _CALLING[1]]
        for way in _REASONING_WAYS:
            text = self.text_of(reasoning_as(probe, way)) or ""
            if "probe0x" in text and "'probe0x'" not in text and '"probe0x"' not in text:
                return way  # and not a list of parts that was printed as it is
        return _REASONING_WAYS[0]


def _is_usual(messages: list[Message]) -> bool:
    """A system message or none, and then questions and answers in turn."""
    turns = messages[messages[0]["role"] == "system" :]
    return len(turns) % 2 == 1 and all(
        message["role"] == ("user", "assistant")[at % 2]
        and message["content"]
        and "tool_calls" not in message
        for at, message in enumerate(turns)
    )
