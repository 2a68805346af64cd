"""Chat templates. They come with the checkpoint, so they run in a sandbox."""

import json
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

from kapitsa import _checks
from kapitsa._errors import KapitsaError, one_line
from kapitsa.text.reasoning import CLOSE, OPEN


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
        self.has_reasoning = OPEN in source or CLOSE in source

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
        checked = [_message(f"messages[{at}]", message) for at, message in enumerate(messages)]
        for name, value in options.items():
            never_thinks = name == "enable_thinking" and not value and not self.has_reasoning
            if name not in self.option_names and not never_thinks:
                raise KapitsaError(f"the model's chat template has no option {name}")
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            text = self._template.render(
                {**usual, **self._special_tokens, **options}, messages=checked
            )
        except Exception as error:
            raise _failure(error) from None
        return _checks.text("the conversation", text)


def _message(name: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _checks.wrong_type(name, "a dict with a role and content", message)
    _checks.text(f"the role of {name}", message.get("role"))
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text_part(name, part) for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    return {**message, "content": _checks.text(f"the content of {name}", content)}


def _text_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise _checks.wrong_type(f"each part of {name}", "of type 'text'", part)
    return _checks.text(f"the text of each part of {name}", part.get("text"))
