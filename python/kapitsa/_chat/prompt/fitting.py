"""Finds out what a template can show, by giving it small conversations, and fits others to that."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property

from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt import history
from kapitsa._chat.prompt.messages import Message, fold_system_messages
from kapitsa._chat.prompt.sandbox import LimitError
from kapitsa._chat.reply.tool_calls import CallFormat

Run = Callable[[list[Message], Mapping[str, object]], str]

_WORD = re.compile(r"probe\d+x")
_REASONING_WAYS = ("reasoning_content", "thinking", "reasoning", "parts")
USER, ASSISTANT, SYSTEM = (
    {"role": role, "content": "."} for role in ("user", "assistant", "system")
)


def _calling(*ids: str, text: str = "") -> list[Message]:
    """An assistant's message with calls, and their results."""
    function = {"name": "f", "arguments": {}}
    calls = [{"id": name, "type": "function", "function": function} for name in ids]
    results = [{"role": "tool", "tool_call_id": name, "content": "."} for name in ids]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


_CALLING = _calling("a" * 9)


class Fitting:
    """For one template, either with tools or without."""

    def __init__(self, run: Run, options: Mapping[str, object], form: CallFormat) -> None:
        self._run, self._options, self._form = run, options, form

    def fitted(self, messages: list[Message], own_calls: bool) -> list[Message]:
        """Changes only what the template would refuse or drop. Without `own_calls`, the template's
        way of writing calls is not the one that the model is being taught."""
        fitted = self._fit_tools(self._fit_system(messages), own_calls)
        if not _is_usual(fitted) and not self._keeps(*fitted):
            plain = history.results_as_user(history.calls_as_text(messages, self._form))
            repairs = (
                history.alternating(self._fit_system(fitted)),
                history.alternating(self._fit_system(plain)),
                history.alternating(fold_system_messages(plain, keep_first=False)),
            )
            fitted = next((repair for repair in repairs if self._keeps(*repair)), fitted)
        if any(message.get("reasoning_content") for message in fitted):
            return history.reasoning_as(fitted, self._reasoning_way)
        return fitted

    def _fit_system(self, messages: list[Message]) -> list[Message]:
        places = [at for at, message in enumerate(messages) if message["role"] == "system"]
        if not places:
            return messages
        keep_first = self._keeps_first_system and (
            messages[-1]["role"] in ("user", "system") or self._keeps_system_after_answer
        )
        if keep_first if places == [0] else self._keeps_any_system:
            return messages
        return fold_system_messages(messages, keep_first)

    def _fit_tools(self, messages: list[Message], own_calls: bool) -> list[Message]:
        if not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            return messages
        if not (own_calls and self._keeps_calls):
            messages = history.calls_as_text(messages, self._form)
            known = own_calls and self._keeps_results
            return messages if known else history.results_as_user(messages)
        if not self._keeps_own_results:
            return history.results_as_user(messages)
        if not self._keeps_any_id:
            messages = history.with_short_ids(messages)
        if self._text_ends_turn:
            messages = history.text_as_reasoning(messages)
        if not self._keeps_text_beside_calls:
            messages = history.text_apart_from_calls(messages)
        return messages if self._keeps_parallel_calls else history.one_call_a_turn(messages)

    def text_of(self, messages: list[Message], **options: object) -> str | None:
        """None if the template refuses them."""
        try:
            return self._run(messages, {**self._options, **options})
        except KapitsaError as error:
            if isinstance(error.__context__, LimitError):
                raise
        return None

    def _keeps(self, *messages: Message) -> bool:
        probe, words = history.skeleton(list(messages))
        if any(message.get("reasoning_content") for message in probe):
            probe = history.reasoning_as(probe, self._reasoning_way)
        return (text := self.text_of(probe)) is not None and words <= set(_WORD.findall(text))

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
        text = self.text_of(history.reasoning_as(thinking, self._reasoning_way))
        return (
            text is None or text.find("probe0x") > text.find("probe2x") > text.find("probe1x") > 0
        )

    @cached_property
    def _reasoning_way(self) -> str:
        probe = [USER, _CALLING[0] | {"reasoning_content": "probe0x"}, _CALLING[1]]
        for way in _REASONING_WAYS:
            text = self.text_of(history.reasoning_as(probe, way)) or ""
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
