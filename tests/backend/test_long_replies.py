"""A thousand tokens are the same with and without speculation, for any layers and weights."""

import pytest

from support.drafters import Scripted
from support.llms import ISAS, PROMPT, load, outcome

OPTIONS = {"max_tokens": 1000, "ignore_eos": True, "logprobs": 1, "temperature": 1.0, "seed": 3}


@pytest.mark.parametrize("isa", ISAS)
def test_a_reply_is_the_same_when_the_last_branch_is_accepted(checkpoint, isa, monkeypatch):
    monkeypatch.setenv("KAPITSA_ISA", isa)
    drafter = Scripted()
    llm = load(checkpoint[0], drafter, quantize=checkpoint[1], device="cpu", cache_mb=0)
    assert isa in llm._runtime.backend.name
    expected = llm.generate(PROMPT, speculate=False, **OPTIONS)
    drafter.follow(PROMPT + expected.tokens, right=3, decoys=1)
    reply = llm.generate(PROMPT, rows=9, **OPTIONS)
    assert outcome(reply) == outcome(expected)
    assert (expected.stats.rounds, reply.stats.rounds) == (999, 250)
