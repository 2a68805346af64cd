"""Whatever is guessed, a reply's masks are those of an llguidance matcher that sees no guess."""

import functools
import random

import numpy as np
import pytest

from kapitsa._chat.grammar import matcher_server
from kapitsa._chat.reply.constraint import CallGrammar
from kapitsa._chat.tools import Tool, ToolSet
from support.call_forms import FORMS
from support.replies import model_of

SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 5},
        "sizes": {"type": "array", "items": {"type": "integer", "maximum": 99}, "maxItems": 2},
        "side": {"enum": ["north", "north-east", "é"]},
    },
    "required": ["the name", "sizes", "side"],
    "additionalProperties": False,
}


def allowed_by(mask):
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def reference_for(model, grammar):
    server = matcher_server._Server(model._launcher._vocabulary())
    server._tokens.tokenize = functools.cache(model.tokenizer.spell_out)
    return server._matcher(server._index, grammar._lark)


def random_reply(reference, model, chance):
    """Its tokens, and the mask before each."""
    tokens, masks = [], []
    while len(tokens) < 80 and not set(tokens[-1:]) & set(model.end_tokens):
        masks.append(reference.compute_bitmask())
        tokens.append(chance.choice(allowed_by(masks[-1])))
        reference.consume_token(tokens[-1])
    assert not reference.is_error()
    return tokens, masks


@pytest.mark.parametrize("kind", ["json", "demanded", "opened"])
@pytest.mark.parametrize("name", FORMS)
def test_no_guess_changes_a_mask(name, kind):
    model, chance = model_of(name).grammars, random.Random(f"{name} {kind}")
    calls = CallGrammar(model, ToolSet((Tool("find", "", SCHEMA),)))
    grammar = {
        "json": lambda: model.json(SCHEMA, True),
        "demanded": lambda: calls.demanded(None),
        "opened": calls.after_opening,
    }[kind]()
    tokens, masks = random_reply(reference_for(model, grammar), model, chance)
    matcher, size = grammar.matcher(), len(model.tokenizer.spellings)

    def guess(at):
        return chance.choice(
            [tokens[at]] * 6 + [*chance.sample(allowed_by(masks[at]), 1), size + 9]
        )

    for at, (token, mask) in enumerate(zip(tokens, masks, strict=True)):
        coming = range(at, min(at + chance.randrange(9), len(tokens)))
        if chance.random() < 0.3:
            matcher.expect([[chance.randrange(size), guess(later)] for later in coming])
        if chance.random() < 0.3:
            matcher.look_ahead([[guess(later) % size for later in coming]])
        assert matcher.mask() == mask
        matcher.advance(token)
