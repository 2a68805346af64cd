"""Constraints and schemas decide the text, and speculation stays on."""

import json

import numpy as np
import pytest

import kapitsa
from kapitsa import _core
from kapitsa._chat.grammar.matcher import Grammar
from support.agent import agent_tokenizer, turns
from support.constraints import Alternating
from support.drafters import Scripted
from support.llms import PROMPT, VOCABULARY, load, outcome
from support.tiny import END, SMOL, make_reciter, save_model

ASK = turns(("user", "Which?"))
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 9},
            "maxItems": 4,
        },
        "日本": {"enum": ["é", "<|im_end|>"]},
    },
    "required": ["name", "sizes", "日本"],
    "additionalProperties": False,
}


def assert_fits(text):
    value = json.loads(text)
    assert list(value) == ["name", "sizes", "日本"]
    assert len(value["name"]) <= 12
    assert set(value["sizes"]) <= set(range(1, 10))
    assert value["日本"] in ("é", "<|im_end|>")


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_constraint_sees_the_accepted_tokens_only(llm, plain, drafter, temperature):
    options = {"max_tokens": 100, "temperature": temperature, "seed": 1, "ignore_eos": True}
    expected = plain.generate(PROMPT, constraint=Alternating(), **options)
    drafter.follow(PROMPT + expected.tokens, right=3, decoys=2)
    reply = llm.generate(PROMPT, constraint=(constraint := Alternating()), rows=16, **options)
    assert reply.tokens == expected.tokens == constraint.seen
    assert [token % 2 for token in reply.tokens] == [0, 1] * 50
    assert max(reply.tokens) < VOCABULARY - 9
    assert reply.stats.accepted > 70


@pytest.mark.parametrize(
    ("mask", "cause"), [(np.zeros(VOCABULARY, bool), "allows no token"), ([True], "booleans")]
)
def test_a_bad_mask_is_named(plain, mask, cause):
    constraint = Alternating()
    constraint.mask = lambda: mask
    with pytest.raises(kapitsa.KapitsaError, match=cause):
        plain.generate(PROMPT, constraint=constraint)


@pytest.mark.parametrize("seed", range(5))
def test_a_schema_holds_a_random_model_with_and_without_drafts(llm, rehearse, seed):
    options = {"json_schema": SCHEMA, "temperature": 1, "seed": seed, "max_tokens": 900}
    expected = rehearse(options, right=4, decoys=1)
    reply = llm.generate(PROMPT, rows=12, **options)
    assert outcome(reply) == outcome(expected)
    assert reply.finish_reason == "stop"
    assert reply.stats.accepted > len(reply.tokens) / 2
    assert_fits(reply.text)


def arguments_of(question, monkeypatch):
    """A list that gains this question's argument each time that a grammar is asked it."""
    seen, follow = [], Grammar.follow

    def noted(self, number, tokens, name, argument):
        if name == question:
            seen.append(argument)
        return follow(self, number, tokens, name, argument)

    monkeypatch.setattr(Grammar, "follow", noted)
    return seen


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_rounds_masks_are_fetched_together(llm, rehearse, monkeypatch, temperature):
    options = {"json_schema": SCHEMA, "temperature": temperature, "seed": 1, "max_tokens": 900}
    expected, asked = rehearse(options, right=6), arguments_of("places", monkeypatch)
    reply = llm.generate(PROMPT, rows=12, **options)
    assert outcome(reply) == outcome(expected)
    assert 0 < len(asked) < len(reply.tokens) / 2


class Letters(kapitsa.Drafter):
    def __init__(self):
        self.guesses = []

    def propose(self, context, path):
        return [] if path else self.guesses


@pytest.mark.parametrize("count", [40, 150])
def test_forbidden_siblings_are_asked_about_together(tiny, monkeypatch, count):
    llm, asked = load(tiny, drafter := Letters()), arguments_of("look_ahead", monkeypatch)
    useless = (t for t in range(VOCABULARY) if not set(llm.detokenize([t])) <= set('01"'))
    drafter.guesses = [(token, 1 / 200) for token in useless][:count]
    schema = {"type": "string", "pattern": "^[01]{30}$"}
    stats = llm.generate(PROMPT, json_schema=schema, rows=4, max_tokens=10).stats
    assert stats.drafted == 0
    assert count / 4 < max(map(len, asked)) <= _core.MOST_TREE_ROWS
    assert len(asked) <= 4 * stats.rounds


def test_each_prompt_of_a_batch_has_its_own_place_in_the_schema(plain):
    for reply in plain.generate_batch([PROMPT, "a", "b"], json_schema=SCHEMA, max_tokens=900):
        assert_fits(reply.text)


def test_a_real_model_answers_in_json():
    llm = kapitsa.load(SMOL, draft="context", quantize="q4", threads=1)
    assert_fits(llm.generate(ASK, json_schema=SCHEMA, max_tokens=100).text)


def model_that_says(folder, *texts):
    tokenizer = agent_tokenizer()
    return save_model(folder, make_reciter(tokenizer, *texts), tokenizer=tokenizer)


def test_a_fence_that_is_drafted_after_the_reasoning_is_rejected(tmp_path):
    drafter = Scripted()
    folder = model_that_says(tmp_path, ["\n", "a", "b", "</think>", "```", END])
    llm = load(folder, drafter)
    free = llm.generate(ASK, speculate=False, max_tokens=5)
    assert (free.reasoning, free.text[:3]) == ("ab", "```")
    drafter.follow(llm.tokenize(ASK) + free.tokens)

    reply = llm.generate(ASK, json_schema=SCHEMA, rows=16, trace=True, max_tokens=900)
    assert reply.rounds[0].tree.tokens[: len(free.tokens)] == free.tokens
    assert (reply.reasoning, reply.stats.accepted >= 2) == ("ab", True)
    assert_fits(reply.text)
    assert reply.tokens == llm.generate(ASK, json_schema=SCHEMA, speculate=False).tokens


def test_a_model_may_open_its_own_reasoning_but_not_end_the_reply_in_it(tmp_path):
    folder = model_that_says(tmp_path, ["\n", "<think>", "a", END], ["a", "</think>", "\n\n"])
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant\n<think>\n", "assistant\n"))
    llm = load(folder)
    assert (llm.generate(ASK).reasoning, llm.generate(ASK).text) == ("a", "")
    reply = llm.generate(ASK, json_schema=SCHEMA, max_tokens=900)
    assert reply.reasoning == "a"
    assert_fits(reply.text)


def test_white_space_cannot_fill_a_reply(tmp_path):
    llm = load(model_that_says(tmp_path, ["{", " ", " "], [" ", "}"]))
    reply = llm.generate("a", json_schema={"type": "object"}, max_tokens=200)
    assert (json.loads(reply.text), reply.finish_reason) == ({}, "stop")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"json_schema": {"enum": {1}}}, "JSON values"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"json_schema": {}, "constraint": Alternating()}, "constraint"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused(plain, options, cause):
    with pytest.raises(kapitsa.KapitsaError, match=cause):
        plain.generate(PROMPT, **options)
