"""logit_bias, min_tokens and stop_token_ids, against transformers and under speculation."""

import numpy as np
import pytest
import torch
import transformers

import kapitsa
from support.checkpoints import refusal_of
from support.distributions import assert_drawn_from, distribution
from support.llms import PROMPT, VOCABULARY, outcome
from support.tiny import END, END_TOKEN

SAMPLED = {"temperature": 1.2, "seed": 4, "max_tokens": 30, "logprobs": 1}
EAGER_TO_END = {"logit_bias": {END_TOKEN: 100}}


def test_a_bias_comes_before_the_penalties_as_in_transformers(llm, plain, rehearse):
    options = {"max_tokens": 60, "ignore_eos": True, "repetition_penalty": 1.4}
    usual = plain.generate(PROMPT, **options).tokens
    bias = {usual[0]: -100.0, 17: 4.0, 250: 6.5}
    expected = rehearse(options | {"logit_bias": bias}, right=4, decoys=2)
    reply = llm.generate(PROMPT, rows=16, logit_bias=bias, **options)
    assert reply.tokens == expected.tokens != usual
    assert reply.stats.rounds == 12

    add = transformers.SequenceBiasLogitsProcessor({(token,): by for token, by in bias.items()})
    repeat = transformers.RepetitionPenaltyLogitsProcessor(1.4)
    logits = torch.tensor(plain.logits(PROMPT + reply.tokens)[len(PROMPT) - 1 :])
    for at, token in enumerate(reply.tokens):
        before = torch.tensor([PROMPT + reply.tokens[:at]])
        assert token == repeat(before, add(before, logits[at : at + 1])).argmax()


def test_biased_samples_have_the_biased_distribution(plain):
    logits = plain.logits([9])[-1].copy()
    bias = {int(logits.argmax()): -2.0, int(logits.argmin()): float(np.ptp(logits))}
    logits[list(bias)] += list(bias.values())
    options = {"temperature": 0.8, "top_k": 20}
    tokens = [
        plain.generate([9], max_tokens=1, seed=n, logit_bias=bias, **options).tokens[0]
        for n in range(1000)
    ]
    assert_drawn_from(tokens, distribution(logits, options))


def test_a_bias_may_have_the_keys_of_json(plain):
    assert plain.generate(PROMPT, max_tokens=3, logit_bias={"44": 100}).tokens == [44] * 3


@pytest.mark.parametrize("least", range(10))
@pytest.mark.parametrize("accept", ["match", "ratio"])
def test_the_end_comes_at_min_tokens_wherever_that_falls_in_a_run(llm, rehearse, least, accept):
    options = SAMPLED | EAGER_TO_END | {"min_tokens": least}
    expected = rehearse(options)
    assert expected.tokens.index(END_TOKEN) == least
    reply = llm.generate(PROMPT, rows=8, accept=accept, **options)
    assert (len(reply.tokens), reply.finish_reason) == (least + 1, "stop")
    assert accept == "ratio" or outcome(reply) == outcome(expected)


def test_min_tokens_holds_back_every_kind_of_stop(plain):
    options = {"min_tokens": 5, "max_tokens": 20, "ignore_eos": True}
    for stop in ({"stop_token_ids": [END_TOKEN]}, {"stop": END}):
        assert len(plain.generate(PROMPT, **EAGER_TO_END, **options, **stop).tokens) == 6
    [letter] = plain.tokenize("x")[-1:]
    reply = plain.generate(PROMPT, logit_bias={letter: 100}, stop="xx", **options)
    assert (reply.text, len(reply.tokens), reply.stop) == ("xxxxx", 7, "xx")


def test_a_constraint_that_allows_only_the_end_outranks_min_tokens(plain):
    class Short(kapitsa.Constraint):
        left = 2

        def mask(self):
            return None if self.left else np.arange(VOCABULARY) == END_TOKEN

        def advance(self, token):
            self.left -= 1

    reply = plain.generate(PROMPT, constraint=Short(), min_tokens=9, **EAGER_TO_END)
    assert reply.tokens.index(END_TOKEN) == 2


def test_min_tokens_cannot_exceed_max_tokens(plain):
    assert "at most max_tokens" in refusal_of(plain.generate, PROMPT, min_tokens=5, max_tokens=4)


@pytest.mark.parametrize("offset", range(8))
def test_a_stop_token_cuts_a_run_at_any_offset(llm, plain, rehearse, offset):
    options = SAMPLED | {"presence_penalty": 100, "ignore_eos": True}
    tokens = rehearse(options).tokens[: 10 + offset]
    reply = llm.generate(PROMPT, rows=8, stop_token_ids={tokens[-1]}, **options)
    assert (reply.tokens, reply.finish_reason, reply.stop) == (tokens, "stop", None)
    assert reply.stats.rounds == 2
    assert reply.text == plain.generate(PROMPT, **options | {"max_tokens": len(tokens) - 1}).text
