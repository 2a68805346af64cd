"""Which tokens may come next in a reply: the grammars of its calls and answer, and its masks."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any, Protocol

from kapitsa._base.errors import SchemaError
from kapitsa._chat.grammar.lark import Rules, quoted
from kapitsa._chat.grammar.matcher import Grammar, Grammars, Launcher
from kapitsa._chat.grammar.matcher_server import Vocabulary
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.reply.parser import Event, ReplyParser
from kapitsa._chat.tools import Tool, ToolSet

_MOST_BLANK_LINES = 2  # between the end of the reasoning and a demanded answer


class Packed(Protocol):
    """What C++ calls. A mask has bit t % 8 of byte t // 8 set if token t may come next."""

    def mask(self) -> bytes | None: ...
    def advance(self, token: int) -> None: ...


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


def _packed(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


class ModelGrammars:
    """One model's grammars, and what its tokens mean to them."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        self.tokenizer, self.end_tokens = tokenizer, end_tokens
        self.form = form = tokenizer.reply_format.calls

        def vocabulary() -> Vocabulary:
            ends = list(end_tokens) or [len(tokenizer.spellings)]
            spellings = tokenizer.spellings + [b""] * (max(ends) + 1 - len(tokenizer.spellings))
            quotes = (t for t, name in tokenizer.controls(True).items() if name == form.quote)
            for token in (*ends, *quotes):  # no text can stand for these
                spellings[token] = b""
            return spellings, ends

        self._launcher = Launcher(vocabulary, tokenizer.spell_out)
        self._starting: threading.Thread | None = None
        self.cache = Grammars(self._launcher)

    def start_early(self) -> None:
        """In the background, since the first grammar would wait for the vocabulary's index."""
        self._starting = threading.Thread(target=self._launcher.start, daemon=True)
        self._starting.start()

    def close(self) -> None:
        if self._starting is not None:
            self._starting.join()
        self.cache = Grammars(self._launcher)
        self._launcher.close()

    def json(self, schema: Mapping[str, Any], is_chat: bool) -> Grammar:
        opening = quoted(self.form.answer_opening) if is_chat and self.form.answer_opening else ""

        def write(checker: Grammar) -> str:
            rules = Rules(checker, demanded=True)
            return rules.grammar(f"{opening} {rules.json(rules.answer(schema))}")

        return self.cache.compiled((opening, json.dumps(schema)), write)

    @cached_property
    def text_tokens(self) -> int:
        """After one without text, such as the start of a turn, no model closes its reasoning."""
        silent = (token for token, text in enumerate(self.tokenizer.spellings) if not text)
        return ((1 << len(self.tokenizer.spellings)) - 1) & ~_bits([*self.end_tokens, *silent])

    @cached_property
    def line_breaks(self) -> dict[int, int]:
        """The tokens that are nothing else, and their lengths."""
        spellings = enumerate(self.tokenizer.spellings)
        return {token: len(text) for token, text in spellings if text and not text.strip(b"\n")}


class CallGrammar:
    """For one request's tools. Nothing is compiled until it is asked for."""

    def __init__(self, model: ModelGrammars, tools: ToolSet) -> None:
        self._model, self._form, self.tools = model, model.form, tools
        self.parallel = tools.parallel and tools.named is None

    @cached_property
    def _key(self) -> str:
        return json.dumps([[astuple(tool) for tool in self.tools.allowed.values()], self.parallel])

    def after_opening(self, spelled: bool = False) -> Grammar:
        """For a call that the model has opened. The token that ends it may go on with any text."""

        def start(rules: Rules, body: str) -> str:
            return f"{body} TEXT" if self.parallel else body

        return self._compiled(("opened", spelled), start, demanded=False, spelled=spelled)

    def demanded(self, schema: Mapping[str, Any] | None) -> Grammar:
        """For an answer that is calls or, given a schema, JSON that fits it."""
        form, tools = self._form, list(self.tools.allowed.values())

        def start(rules: Rules, body: str) -> str:
            calls = call = rules.add(f"{quoted(form.opening) if form.opening else ''} {body}")
            if self.parallel and form.separator is not None:
                calls += f" ({quoted(form.separator) if form.separator else ''} {call})*"
            return (
                calls if schema is None else form.or_json(rules, calls, tools, rules.answer(schema))
            )

        return self._compiled(("demanded", json.dumps(schema)), start, demanded=True)

    def _compiled(
        self,
        kind: object,
        start: Callable[[Rules, str], str],
        demanded: bool,
        spelled: bool = False,
    ) -> Grammar:
        controls = self._model.tokenizer.controls(True)
        tokens = {} if spelled else {name: token for token, name in controls.items()}

        def compiled(tools: list[Tool]) -> Grammar:
            def write(checker: Grammar) -> str:
                rules = Rules(checker, demanded, tokens)
                return rules.grammar(start(rules, self._form.grammar(rules, tools, self.parallel)))

            return self._model.cache.compiled((kind, self._key), write)

        tools = list(self.tools.allowed.values())
        try:
            return compiled(tools)
        except (SchemaError, RecursionError):
            if all(tool.strict for tool in tools):
                raise
        # A tool that is not strict is never refused for its schema.
        return compiled([tool if tool.strict else replace(tool, schema={}) for tool in tools])


class ReplyConstraint:
    """Feeds the parser in the middle of a round, and masks by where the parser then stands."""

    def __init__(
        self,
        model: ModelGrammars,
        parser: ReplyParser,
        reasoning_budget: int | None = None,
        callers: Packed | None = None,  # the caller's own constraint, which holds too
    ) -> None:
        self._model, self._parser = model, parser
        self._budget, self._callers = reasoning_budget, callers
        self._forced: list[int] = []  # the rest of a tag
        self._blank_lines = 0
        self.events: deque[list[Event]] = deque()  # by token, for any thread to take
        if parser.answer is not None and parser.state != "answer":
            _ = model.text_tokens, model.line_breaks  # slow the first time, so not in a round

    def advance(self, token: int) -> None:
        parser, spell_out = self._parser, self._model.tokenizer.spell_out
        if self._callers is not None:
            self._callers.advance(token)
        if parser.answer is not None and parser.state == "closed":
            self._blank_lines += self._model.line_breaks.get(token, 0)
        self.events.append(parser.feed(token))
        del self._forced[:1]
        if parser.state == "start" and parser.answer is not None:
            self._forced = self._opening[len(parser.tokens) :]
        elif parser.state != "reasoning" or parser.matcher is not None:
            self._forced = []
        elif self._budget is not None and parser.block_tokens >= self._budget and not self._forced:
            self._forced = spell_out(parser.close_tag.encode())

    @cached_property
    def _opening(self) -> list[int]:
        tags, spell_out = (
            self._model.tokenizer.reply_format.reasoning,
            self._model.tokenizer.spell_out,
        )
        assert tags is not None
        return spell_out((tags.open + tags.label).encode())

    def mask(self) -> bytes | None:
        ours, theirs = self._mask(), self._callers.mask() if self._callers else None
        if ours is None or theirs is None:
            return theirs if ours is None else ours
        return _packed(int.from_bytes(ours, "little") & int.from_bytes(theirs, "little"))

    def look_ahead(self, paths: list[list[int]]) -> list[list[int] | None]:
        """As Matcher.look_ahead, and empty while the text is free."""
        matcher = self._parser.matcher
        return [] if matcher is None else matcher.look_ahead(paths)

    def expect(self, favourites: list[list[int]]) -> None:
        if self._parser.matcher is not None:
            self._parser.matcher.expect(favourites)

    def _mask(self) -> bytes | None:
        parser, model = self._parser, self._model
        if self._forced:
            return _packed(1 << self._forced[0])
        if parser.matcher is not None:
            return parser.matcher.mask()
        if parser.state == "done" and model.end_tokens:
            return _packed(_bits(model.end_tokens))
        if parser.answer is None:
            return None
        if parser.state == "reasoning":  # which may not end the reply without an answer
            return _packed(model.text_tokens | _bits(model.end_tokens if parser.considered else ()))
        left = _MOST_BLANK_LINES - self._blank_lines
        breaks = (token for token, size in model.line_breaks.items() if size <= left)
        others = _bits(self._opening[:1] if parser.state == "start" else breaks)
        return _packed(int.from_bytes(parser.answer.mask(), "little") | others)
