"""What a drafter written in Python is told, and what happens when it misbehaves."""

import math

import numpy as np
import pytest

import kapitsa
from support.drafters import Scripted
from support.llms import PROMPT, engine_of, load

OPTIONS = {"max_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokens(tiny):
    return load(tiny).generate(PROMPT, **OPTIONS).tokens


@pytest.fixture
def drafter(tokens):
    return Scripted(PROMPT + tokens, right=2)


@pytest.fixture
def llm(tiny, drafter):
    return load(tiny, [tiny, drafter])


def test_commits_tell_the_whole_reply(llm, drafter, tokens):
    seen = tokens[:1]

    def commit(context, emitted):
        seen.extend(emitted)
        assert context == PROMPT + seen

    drafter.commit = commit
    llm.generate(PROMPT, rows=6, **OPTIONS)
    assert seen == tokens


@pytest.mark.parametrize("method", ["propose", "commit"])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_its_exception_reaches_the_caller_and_the_model_survives(
    llm, drafter, tokens, method, kind
):
    def fail(context, other):
        if len(context) > 15:
            raise kind("mine")
        return []

    setattr(drafter, method, fail)
    with pytest.raises(kind, match="mine"):
        llm.generate(PROMPT, rows=6, **OPTIONS)
    assert engine_of(llm).kv_blocks_in_use == 0
    delattr(drafter, method)
    assert llm.generate(PROMPT, rows=6, **OPTIONS).tokens == tokens


@pytest.mark.parametrize(
    ("proposal", "cause"),
    [
        (None, "proposal"),
        ({5: 0.5}, "proposal"),
        ([5], "pair"),
        ([(5, 0.5, 1)], "pair"),
        ([(320, 0.5)], "320"),
        ([(-1, 0.5)], "-1"),
        ([(2**40, 0.5)], "out of range"),
        ([(0.5, 5)], "token id"),
        ([(5, 1.5)], "probability"),
        ([(5, math.nan)], "probability"),
        ([(5, "likely")], "probability"),
    ],
)
def test_a_bad_proposal_is_named(llm, drafter, tokens, proposal, cause):
    drafter.propose = lambda context, path: proposal
    with pytest.raises(kapitsa.KapitsaError, match=cause):
        llm.generate(PROMPT, rows=6, **OPTIONS)
    del drafter.propose
    assert llm.generate(PROMPT, rows=6, **OPTIONS).tokens == tokens


@pytest.mark.parametrize(
    "guesses",
    [
        [(5, 0.5), (5, 0.9)],
        [(5, 0), (6, 0)],
        [(token, 1) for token in range(320)],
        [(np.int64(5), np.float32(0.5))],
    ],
    ids=["repeated", "hopeless", "everything", "numpy"],
)
def test_an_odd_proposal_changes_nothing(tiny, drafter, tokens, guesses):
    drafter.propose = lambda context, path: iter(guesses)
    reply = load(tiny, drafter).generate(PROMPT, rows=8, **OPTIONS)
    assert reply.tokens == tokens
    assert reply.stats.drafted == 7 * reply.stats.rounds


def test_using_the_model_from_inside_a_round_is_refused(llm, drafter):
    for use in (llm.generate, llm.logits):
        drafter.propose = lambda context, path, use=use: use([5])
        with pytest.raises(kapitsa.KapitsaError, match="inside one of its own rounds"):
            llm.generate(PROMPT, rows=6, **OPTIONS)
    assert engine_of(llm).kv_blocks_in_use == 0
