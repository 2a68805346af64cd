"""Dictates a reply to its parser and its constraint, token by token and without a model."""

import functools
import itertools
import re
from dataclasses import dataclass

from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._chat.reply.constraint import CallGrammar, ModelGrammars, ReplyConstraint
from kapitsa._chat.reply.parser import Reasoning
from kapitsa._chat.tools import Tool, ToolCall, ToolSet
from support.call_forms import FORMS
from support.tiny import END_TOKEN, make_tokenizer

SPELLED = "\x00"  # inside a tag, it keeps the tag in ordinary tokens, and is left out


class PreventedError(Exception):
    """The constraint forbids a token. It has the text up to and with that one."""


@dataclass
class Read:
    events: list
    cut_short: bool

    @property
    def reasoning(self):
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def items(self):
        """The answer's texts and calls."""
        whole = (event for event in self.events if isinstance(event, str | ToolCall))
        runs = [list(run) for _, run in itertools.groupby(whole, type)]
        return [i for run in runs for i in (["".join(run)] if isinstance(run[0], str) else run)]


class Model:
    def __init__(self, tokenizer, end=END_TOKEN):
        self.tokenizer, self.end = tokenizer, end
        self.grammars = ModelGrammars(tokenizer, [end])

    def tokens(self, text):
        return [t for part in text.split(SPELLED) for t in self.tokenizer.spell_out(part.encode())]

    def start(self, tools=(), start="turn", schema=None, budget=None, **choice):
        """A parser and its constraint. `tools` are Tools, or schemas by name."""
        if isinstance(tools, dict):
            tools = [Tool(name, None, schema) for name, schema in tools.items()]
        calls = CallGrammar(self.grammars, ToolSet(tuple(tools), **choice)) if tools else None
        answer = None
        if choice.get("required") or schema is not None:
            answer = (
                calls.demanded(schema) if calls else self.grammars.json(schema, start != "text")
            )
        spelling = self.tokenizer.spellings.__getitem__
        parser = self.tokenizer.reply_format.parser(self.tokenizer, spelling, start, calls, answer)
        return parser, ReplyConstraint(self.grammars, parser, budget)

    def read(self, text, *request, cut=False, **options):
        """The text may be a list of tokens."""
        parser, constraint = self.start(*request, **options)
        tokens = self.tokens(text) if isinstance(text, str) else text
        for token in tokens + [self.end] * (not cut):
            mask = constraint.mask()
            if mask is not None and not int.from_bytes(mask, "little") >> token & 1:
                raise PreventedError(self.tokenizer.decode([*parser.tokens, token]))
            constraint.advance(token)
        events = [*itertools.chain(*constraint.events), *parser.finish(cut=cut)]
        return Read(events, parser.cut_short)

    def allows(self, text, *request, **options):
        try:
            self.read(text, *request, **options)
        except PreventedError:
            return False
        return True


def tags_of(form):
    """Those that its published models have tokens for."""
    written = form.think.format("") + form.write([("f", {})])
    return sorted({*form.special, *re.findall("</?think>|</?tool_call>", written)})


@functools.cache
def model_of(name, tokens=True, template=None):
    """Without `tokens`, every tag is ordinary text."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(tags_of(FORMS[name]) if tokens else [], special_tokens=True)
    definition = tokenizer.backend_tokenizer.to_str()
    return Model(Tokenizer(definition, template or FORMS[name].template, {}))
