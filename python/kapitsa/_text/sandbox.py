"""Runs a chat template. It is a stranger's program, so its reach, time and output are limited."""

import json
import time
from collections.abc import Callable, Mapping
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
from jinja2.visitor import NodeTransformer

MOST_SECONDS = 2  # of the thread's own processor time, so a busy machine does not count
MOST_CHARACTERS = 1 << 26
_MOST_BITS = 1 << 16

_deadline: ContextVar[float] = ContextVar("deadline")
_seal: ContextVar[Callable[[str], str]] = ContextVar("seal")


class LimitError(jinja2.TemplateError):
    """The template is too slow, or writes too much."""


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
def _within_limits(_context: Context, value: object) -> object:
    if time.thread_time() > _deadline.get():
        raise LimitError(f"it did not finish within {MOST_SECONDS} s")
    if isinstance(value, str | list | tuple) and len(value) > MOST_CHARACTERS:
        raise LimitError("one of its values is too large")
    return value


class _AddChecks(NodeTransformer):
    """Whatever can repeat, or can make a value grow, is followed by a look at the limits."""

    def visit(self, node: Node, *_arguments: Any, **_options: Any) -> Node:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For) and node.test is not None:
            node.test = self._checked(node.test)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(self._checked(nodes.Const(0))))
        return self._checked(node) if self._grows(node) else node

    def _grows(self, node: Node) -> bool:
        if not isinstance(node, nodes.Filter):
            return isinstance(node, nodes.Concat | nodes.Mod)
        if isinstance(node.node, nodes.Filter):
            return self._grows(node.node)
        return node.node is not None  # the filter of a block has none, and cannot be wrapped

    def _checked(self, node: Node) -> nodes.Filter:
        return nodes.Filter(node, "within_limits", [], [], None, None, lineno=node.lineno)


def _replace(text: str, old: str, new: str, count: int | None = -1) -> str:
    """Removing a word joins what stood around it, which must not form a special token's name."""
    count = -1 if count is None else count
    if len(text) + text.count(old) * len(new) > MOST_CHARACTERS:
        raise LimitError("the result of a replace is too large")
    if old and not new:
        *pieces, last = text.split(old, count)
        return "".join(map(_seal.get(), pieces)) + last
    return text.replace(old, new, count)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters |= {"tojson": _to_json, "within_limits": _within_limits}
        self.filters["replace"] = lambda text, old, new, count=None: _replace(
            str(text), str(old), str(new), count
        )
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and function.__name__ == "replace":
            return _replace(text, *arguments)
        return _within_limits(context, super().call(context, function, *arguments, **options))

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
            raise LimitError(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


class Sandbox:
    """Its methods may raise anything."""

    def __init__(self, source: str) -> None:
        self._source = source

    def variables(self) -> set[str]:
        return jinja2.meta.find_undeclared_variables(_Environment().parse(self._source))

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = _Environment()
        tree = _AddChecks().visit(environment.parse(self._source))
        return environment.from_string(tree.set_lineno(1).set_environment(environment))  # type: ignore[arg-type]

    def render(self, variables: Mapping[str, object], seal: Callable[[str], str] = str) -> str:
        """`seal` is given the text before each word that the template removes."""
        template, pieces, size = self._template, [], 0
        _seal.set(seal)
        _deadline.set(time.thread_time() + MOST_SECONDS)
        for piece in template.generate(variables):
            if (size := size + len(piece)) > MOST_CHARACTERS:
                raise LimitError(f"it wrote more than {MOST_CHARACTERS} characters")
            pieces.append(piece)
        return "".join(pieces)
