"""Trained drafters load, draft, and leave the reply as plain decoding gives it."""

import pytest

from support.llms import PROMPT, load, outcome
from support.tiny import HYBRID, HYBRID_MOE, make_model, save_model
from support.trained import KINDS, add_mtp_head, save_drafter


def assert_drafts_and_changes_nothing(llm):
    for sampling in ({}, {"temperature": 0.8, "seed": 1}):
        options = {"max_tokens": 80, "ignore_eos": True, "logprobs": 1} | sampling
        plain = llm.generate(PROMPT, speculate=False, **options)
        for rows in (None, 24):
            reply = llm.generate(PROMPT, rows=rows, **options)
            assert outcome(reply) == outcome(plain)
        assert reply.stats.drafted > 0


@pytest.mark.parametrize("quantize", ["none", "q8"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_block_drafter(tiny, tmp_path, kind, quantize):
    drafter = save_drafter(tmp_path, tiny, kind)
    assert_drafts_and_changes_nothing(load(tiny, drafter, quantize=quantize))


@pytest.mark.parametrize("quantize", ["none", "q8"])
@pytest.mark.parametrize("family", [HYBRID, HYBRID_MOE])
def test_an_mtp_head(tmp_path, family, quantize):
    target = add_mtp_head(save_model(tmp_path, make_model(family)))
    assert_drafts_and_changes_nothing(load(target, "mtp", quantize=quantize))
