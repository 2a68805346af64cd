"""Chat templates. They come with the checkpoint, so they run in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._text.messages import Message, checked_message, fold_system_messages
from kapitsa._text.reply_format import ReplyFormat


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _failure(error: Exception) -> KapitsaError:
    return KapitsaError(f"the model's chat template failed: {one_line(error)}")


class ChatTemplate:
    """A template is a program, and can fail in any way."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self.reply_format = ReplyFormat.of(source)
        self._knows_developer = re.search("['\"]developer['\"]", source) is not None

    @cached_property
    def _template(self) -> jinja2.Template:
        return _environment().from_string(self._source)

    @cached_property
    def option_names(self) -> set[str]:
        """The variables that it reads, which a caller may set."""
        try:
            names = jinja2.meta.find_undeclared_variables(_environment().parse(self._source))
        except Exception as error:
            raise _failure(error) from None
        return names - {"messages", *self._special_tokens}

    def render(self, messages: Sequence[object], options: Mapping[str, object]) -> str:
        """The conversation, ending where the assistant's next turn begins."""
        checked = [checked_message(f"messages[{at}]", item) for at, item in enumerate(messages)]
        for name, value in options.items():
            never_thinks = (
                name == "enable_thinking" and not value and not self.reply_format.reasoning
            )
            if name not in self.option_names and not never_thinks:
                raise KapitsaError(f"the model's chat template has no option {name}")
        if "tool_calls" not in self._source and any("tool_calls" in item for item in checked):
            raise KapitsaError("the model's chat template would leave out the tool_calls")
        return checks.text("the conversation", self._run(self._fitted(checked), options))

    def _run(self, messages: list[Message], options: Mapping[str, object]) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(
                {**usual, **self._special_tokens, **options}, messages=messages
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
