"""In each form, whatever a model writes under its constraint is a valid call, or is cut short."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa._chat.reply.parser import ArgumentsPiece, CallBegun
from kapitsa._chat.tools import Tool, ToolCall
from support.call_forms import FORMS
from support.replies import model_of, tags_of

LETTERS = st.text(st.characters(codec="utf-8", exclude_characters="<\0"))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | LETTERS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
SCALARS = [{"type": name} for name in ("string", "integer", "number", "boolean", "null")]
SCALARS += [{"enum": ["a", "", 1]}, {"type": "string", "enum": ["7", "é"]}]
each_form = pytest.mark.parametrize("name", [name for name in FORMS if name != "generic"])


def random_schema(random, depth=0):
    kind = random.choice(["scalar", "scalar", "array", "union", "object"]) if depth else "object"
    if kind == "scalar" or depth > 2:
        return random.choice(SCALARS)
    if kind == "array":
        return {"type": "array", "items": random_schema(random, depth + 1)}
    if kind == "union":
        return {"anyOf": [random_schema(random, depth + 1), random.choice(SCALARS)]}
    keys = random.sample(["a", "ab", "b c", "é", "name"], random.randint(0, 3))
    properties = {key: random_schema(random, depth + 1) for key in keys}
    required = [key for key in keys if random.random() < 0.5]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


@each_form
@pytest.mark.parametrize("seed", range(8))
def test_a_reply_that_opens_a_call_ends_as_a_valid_one_or_is_cut_short(name, seed):
    chance, model, tags = random.Random(seed), model_of(name), tags_of(FORMS[name])
    tools = [
        Tool(f"f{'_' * n}", None, random_schema(chance), chance.random() < 0.3) for n in range(3)
    ]
    parser, constraint = model.start(tools, required=seed % 4 == 0, start="no reasoning")
    form, weights = model.tokenizer.reply_format.calls, np.ones(len(model.tokenizer.spellings))
    weights[model.tokenizer._ids('"}],\n' + "".join(tags))] = 30
    opening = model.tokenizer._ids(
        form.openings[0] if form.openings else f"{form.opening}functions."
    )
    script = [] if parser.answer else opening
    while len(parser.tokens) < 400 and model.end not in parser.tokens:
        mask = constraint.mask() or b"\xff" * len(weights)
        allowed = np.unpackbits(
            np.frombuffer(mask, np.uint8), count=len(weights), bitorder="little"
        )
        if name == "xml" and parser.matcher and not script and chance.random() < 0.1:
            ending = model.tokens("\n</parameter>\n<")
            script = ending if parser.matcher.count_allowed(ending) == len(ending) else []
        drawn = chance.choices(range(len(weights)), weights * allowed)[0]
        constraint.advance(script.pop(0) if script else drawn)
    events = [e for step in constraint.events for e in step] + parser.finish(
        cut=model.end not in parser.tokens
    )

    calls, sent = [event for event in events if isinstance(event, ToolCall)], ""
    assert calls or parser.cut_short
    assert not parser.cut_short or model.end not in parser.tokens
    for event in events:
        if isinstance(event, ToolCall):
            jsonschema.validate(event.arguments, parser.calls.tools.allowed[event.name].schema)
            assert json.loads(sent) == event.arguments
        sent = (
            ""
            if isinstance(event, CallBegun)
            else sent + event.text
            if isinstance(event, ArgumentsPiece)
            else sent
        )
    text = "".join(event for event in events if isinstance(event, str))
    assert [tag for tag in tags if tag in text] == []


@each_form
@settings(max_examples=settings().max_examples // 8)
@given(
    st.lists(st.fixed_dictionaries({"v": LETTERS, "w": st.lists(VALUES, max_size=2)}), max_size=2)
)
def test_what_a_model_wrote_comes_back(name, listed):
    form, schema = FORMS[name], {"properties": {"v": {"type": "string"}, "w": {"type": "array"}}}
    calls = [("f", arguments) for arguments in listed]
    text = form.think.format("so") + (form.write(calls) if calls else form.say.format("yes"))
    reply = model_of(name).read(text, {"f": schema})
    expected = [ToolCall(*call) for call in calls] or ["yes"]
    assert (reply.reasoning, reply.items) == ("so" if form.think else "", expected)
