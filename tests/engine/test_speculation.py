"""Speculation changes the number of rounds, and never the reply."""

import itertools
import random

import pytest

from support.llms import PROMPT, load, outcome, path_lengths, set_clock

GREEDY = {"max_tokens": 1000, "ignore_eos": True}
SEEDED = GREEDY | {"temperature": 1.0, "seed": 42}
FILTERED = GREEDY | {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 1}
each_sampling = pytest.mark.parametrize(
    "options", [GREEDY, SEEDED, FILTERED], ids=["greedy", "seeded", "filtered"]
)


@each_sampling
@pytest.mark.parametrize(
    ("right", "decoys", "rows", "emitted"),
    [
        pytest.param(64, 0, 8, 8, id="perfect"),
        pytest.param(64, 0, 64, 64, id="perfect-wide"),
        pytest.param(0, 0, 8, 1, id="always-wrong"),
        pytest.param(1, 0, 8, 2, id="right-for-1"),
        pytest.param(5, 0, 8, 6, id="right-for-5"),
        pytest.param(4, 2, 16, 5, id="right-on-the-last-branch"),
    ],
)
def test_a_scripted_drafter_is_accepted_as_far_as_it_is_right(
    llm, rehearse, options, right, decoys, rows, emitted
):
    expected = rehearse(options, right=right, decoys=decoys)
    reply = llm.generate(PROMPT, rows=rows, trace=True, **options)
    assert len(reply.tokens) == 1000
    assert outcome(reply) == outcome(expected)
    assert set(path_lengths(reply)[:-1]) == {emitted}
    assert all(len(item.tree) > 1 for item in reply.rounds)
    if decoys:
        assert all(item.path[1] == decoys + 1 for item in reply.rounds)


@pytest.mark.parametrize("quantize", ["q8", "q4"])
def test_quantised_greedy_replies_are_the_same_on_and_off(tiny, drafter, quantize):
    """Sampled ones are in tests/backend, for every type of weight and instruction set."""
    llm = load(tiny, drafter, quantize=quantize, cache_mb=0)
    expected = llm.generate(PROMPT, speculate=False, logprobs=1, **GREEDY)
    drafter.follow(PROMPT + expected.tokens, right=3, decoys=1)
    reply = llm.generate(PROMPT, rows=9, logprobs=1, **GREEDY)
    assert outcome(reply) == outcome(expected)
    assert (expected.stats.rounds, reply.stats.rounds) == (999, 250)


def test_a_seed_gives_one_reply_at_any_tree_size_and_under_any_clock(llm, plain, rehearse):
    options = SEEDED | {"max_tokens": 300}
    expected = rehearse(options, right=6, decoys=1)
    for rows in (4, 32):
        assert llm.generate(PROMPT, rows=rows, **options).tokens == expected.tokens

    histories = set()
    for seed in range(4):
        rng = random.Random(seed)
        times = itertools.accumulate(map(rng.lognormvariate, itertools.repeat(0), [2] * 10**6))
        reply = set_clock(llm, times.__next__).generate(PROMPT, trace=True, **options)
        assert reply.tokens == expected.tokens
        histories.add(tuple(len(item.tree) for item in reply.rounds))
    assert len(histories) > 1
    assert plain.generate(PROMPT, **options | {"seed": 43}).tokens != expected.tokens


def test_a_perfect_drafter_is_used_unasked_even_if_drafting_is_most_of_a_round(llm, rehearse):
    """Under this clock a round takes about 4 ms, and 2 more for each token that is drafted."""
    expected = rehearse(GREEDY)
    reply = set_clock(llm).generate(PROMPT, **GREEDY)
    assert reply.tokens == expected.tokens
    assert 700 < reply.stats.accepted <= reply.stats.drafted
    assert reply.stats.no_speculation is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"speculate": False}, "turned off"),
        ({"rows": 1}, "one row"),
        ({"max_tokens": 1}, "first token"),
        ({}, "no guess"),
    ],
)
def test_a_reply_without_drafts_says_why(llm, options, reason):
    stats = llm.generate(PROMPT, **{"max_tokens": 5} | options).stats
    assert (stats.drafted, stats.accepted) == (0, 0)
    assert reason in stats.no_speculation


def test_a_model_without_a_drafter_says_so(plain):
    assert "no drafter" in plain.generate(PROMPT, max_tokens=5).stats.no_speculation
