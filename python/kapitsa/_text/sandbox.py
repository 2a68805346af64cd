"""Runs a chat template. It is a stranger's program, so its reach, time and output are limited."""

import json
import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_SECONDS = 2  # of the thread's own processor time, so a busy machine does not count
MOST_CHARACTERS = 1 << 26
_MOST_BITS = 1 << 16

_deadline: ContextVar[float] = ContextVar("deadline")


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


@jinja2.pass_context  # which keeps Jinja from calling it just once, while it compiles
def _check_time(_context: Context, _value: object) -> None:
    if time.thread_time() > _deadline.get():
        raise jinja2.TemplateError(f"it did not finish within {MOST_SECONDS} s")


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters |= {"tojson": _to_json, "check_time": _check_time}
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One of these can take longer than any loop."""
        lengths = [len(side) for side in (left, right) if isinstance(side, str | list | tuple)]
        numbers = [side for side in (left, right) if isinstance(side, int)]
        if len(numbers) == 2:
            bits = (
                left.bit_length() * right
                if operator == "**"
                else max(numbers, key=abs).bit_length()
            )
            too_large = bits > _MOST_BITS
        else:
            times = numbers[0] if numbers and operator == "*" else 1
            too_large = sum(lengths) * times > MOST_CHARACTERS
        if too_large:
            raise jinja2.TemplateError(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


class Sandbox:
    """Its methods may raise anything."""

    def __init__(self, source: str) -> None:
        self._source = source

    def variables(self) -> set[str]:
        return jinja2.meta.find_undeclared_variables(_Environment().parse(self._source))

    @cached_property
    def _template(self) -> jinja2.Template:
        """Whatever can run again and again first looks at the clock."""
        environment = _Environment()
        tree = environment.parse(self._source)
        repeating = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
        for block in list(tree.find_all(repeating)):
            check = nodes.ExprStmt(nodes.Filter(nodes.Const(0), "check_time", [], [], None, None))
            block.body.insert(0, check.set_lineno(block.lineno))  # type: ignore[attr-defined]
        return environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]

    def render(self, variables: Mapping[str, object]) -> str:
        template, pieces, size = self._template, [], 0
        _deadline.set(time.thread_time() + MOST_SECONDS)
        for piece in template.generate(variables):
            if (size := size + len(piece)) > MOST_CHARACTERS:
                raise jinja2.TemplateError(f"it wrote more than {MOST_CHARACTERS} characters")
            pieces.append(piece)
        return "".join(pieces)
