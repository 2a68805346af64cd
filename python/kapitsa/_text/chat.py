"""Fits a conversation to a chat template, and renders it."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._text.messages import Message, checked_message, fold_system_messages
from kapitsa._text.reply_format import ReplyFormat
from kapitsa._text.sandbox import Sandbox
from kapitsa._text.special_tokens import SpecialTokens


def _failure(error: Exception) -> KapitsaError:
    return KapitsaError(f"the model's chat template failed: {one_line(error)}")


class ChatTemplate:
    """A template is a program, and can fail in any way."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.now: datetime | None = None  # what it is told in place of the clock's time
        self._source = source
        self._sandbox = Sandbox(source)
        self._special_tokens = special_tokens
        self.reply_format = ReplyFormat.of(source)
        self._knows_developer = re.search("['\"]developer['\"]", source) is not None

    @cached_property
    def option_names(self) -> set[str]:
        """The variables that it reads, which a caller may set."""
        try:
            names = self._sandbox.variables()
        except Exception as error:
            raise _failure(error) from None
        return names - {"messages", *self._special_tokens}

    def render(
        self,
        messages: Sequence[object],
        options: Mapping[str, object],
        special: SpecialTokens | None = None,
    ) -> str:
        """The conversation, ending where the assistant's next turn begins. With `special`, the
        names of special tokens are marked in all that comes from the caller."""
        checked = [checked_message(f"messages[{at}]", item) for at, item in enumerate(messages)]
        for name, value in options.items():
            never_thinks = (
                name == "enable_thinking" and not value and not self.reply_format.reasoning
            )
            if name not in self.option_names and not never_thinks:
                raise KapitsaError(f"the model's chat template has no option {name}")
        if "tool_calls" not in self._source and any("tool_calls" in item for item in checked):
            raise KapitsaError("the model's chat template would leave out the tool_calls")
        fitted = self._fitted(checked)
        if special is not None:
            text = self._run(special.escape(fitted), special.escape(options), special.seal)
        else:
            text = self._run(fitted, options)
        return checks.text("the conversation", text)

    def _run(
        self,
        messages: list[Message],
        options: Mapping[str, object],
        seal: Callable[[str], str] = str,
    ) -> str:
        usual: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        if self.now is not None:
            usual["strftime_now"] = self.now.strftime
        try:
            return self._sandbox.render(
                {**usual, **self._special_tokens, **options, "messages": messages}, seal
            )
        except Exception as error:
            raise _failure(error) from None

    def _fitted(self, messages: list[Message]) -> list[Message]:
        """Changes only what the template would refuse, drop, or show under an unknown role."""
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        places = [at for at, message in enumerate(messages) if message["role"] == "system"]
        if not places or (self._keeps_first_system if places == [0] else self._keeps_any_system):
            return messages
        return fold_system_messages(messages, keep_first=self._keeps_first_system)

    @cached_property
    def _keeps_first_system(self) -> bool:
        return self._keeps("system", "user")

    @cached_property
    def _keeps_any_system(self) -> bool:
        return self._keeps("system", "system", "user", "assistant", "system", "user")

    def _keeps(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"probe{at}"} for at, role in enumerate(roles)]
        try:
            text = self._run(messages, {})
        except KapitsaError:
            return False
        return all(message["content"] in text for message in messages)
