"""Sampling, penalties and logprobs, against independent computations from the logits."""

import collections
import functools

import numpy as np
import pytest
import scipy.special
import torch
import transformers

from support.distributions import SOFTMAX_ROUNDING, assert_drawn_from, distribution
from support.llms import PROMPT, load, outcome
from support.tiny import make_model, save_model


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6},
        {"temperature": 1.8},
        {"temperature": 1.0, "top_k": 12},
        {"temperature": 0.8, "top_p": 0.6},
        {"temperature": 1.2, "min_p": 0.2},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.7, "min_p": 0.1},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution(plain, options):
    tokens = [plain.generate([9], max_tokens=1, seed=n, **options).tokens[0] for n in range(3000)]
    assert_drawn_from(tokens, distribution(plain.logits([9])[-1], options))


def test_drafted_tokens_keep_the_joint_distribution(llm, drafter):
    options = {"temperature": 1.0, "top_k": 3}

    def likely_after(tokens):
        probabilities = distribution(llm.logits([9, *tokens])[-1], options)
        return [(int(token), probabilities[token]) for token in np.flatnonzero(probabilities)]

    texts = {(): 1.0}
    for _ in range(3):
        texts = {(*t, token): p * q for t, p in texts.items() for token, q in likely_after(t)}
    drafter.follow([9, *max(texts, key=texts.get)])
    replies = [
        llm.generate([9], max_tokens=3, seed=seed, rows=4, ignore_eos=True, **options)
        for seed in range(2000)
    ]
    assert sum(reply.stats.accepted for reply in replies) > 200
    drawn = [list(texts).index(tuple(reply.tokens)) for reply in replies]
    assert_drawn_from(drawn, np.array(list(texts.values())))


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}], ids=str)
def test_the_narrowest_filter_is_greedy(plain, narrow):
    reply = plain.generate(PROMPT, max_tokens=40, temperature=5.0, **narrow)
    assert reply.tokens == plain.generate(PROMPT, max_tokens=40).tokens


def test_replies_without_a_seed_differ(plain):
    first, second = plain.generate_batch(
        [PROMPT] * 2, temperature=2, max_tokens=40, ignore_eos=True
    )
    assert first.tokens != second.tokens


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.4},
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.8, "presence_penalty": -0.3, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_penalties_count_a_rows_ancestors_and_not_its_siblings(llm, plain, rehearse, penalties):
    options = {"max_tokens": 200, "ignore_eos": True}
    expected = rehearse(options | penalties, right=4, decoys=3)
    reply = llm.generate(PROMPT, rows=20, **options, **penalties)
    assert reply.tokens == expected.tokens != plain.generate(PROMPT, **options).tokens
    assert reply.stats.rounds == 40

    repeat = transformers.RepetitionPenaltyLogitsProcessor(penalties.get("repetition_penalty", 1.0))
    logits = torch.tensor(plain.logits(PROMPT + reply.tokens)[len(PROMPT) - 1 :]).double()
    for at, token in enumerate(reply.tokens):
        scores = repeat(torch.tensor([PROMPT + reply.tokens[:at]]), logits[at : at + 1])[0].clone()
        for used, count in collections.Counter(reply.tokens[:at]).items():
            scores[used] -= penalties.get("presence_penalty", 0)
            scores[used] -= penalties.get("frequency_penalty", 0) * count
        assert token == scores.argmax()


def test_penalties_apply_when_sampling_too(llm, rehearse):
    options = {"max_tokens": 150, "ignore_eos": True, "temperature": 1.0, "seed": 3}
    assert len(set(rehearse(options).tokens)) < 150
    expected = rehearse(options | {"presence_penalty": 100})
    reply = llm.generate(PROMPT, rows=8, presence_penalty=100, **options)
    assert reply.tokens == expected.tokens
    assert len(set(reply.tokens)) == 150


@pytest.mark.parametrize("count", [0, 5, 8, 9, 100])
def test_logprobs_are_the_models_own_log_softmax(llm, rehearse, count):
    options = {"max_tokens": 64, "ignore_eos": True, "logprobs": count}
    options |= {"temperature": 0.7, "top_k": 40, "presence_penalty": 1.0, "seed": 5}
    expected = rehearse(options, right=3, decoys=1)
    reply = llm.generate(PROMPT, rows=8, **options)
    assert outcome(reply) == outcome(expected)
    assert reply.stats.rounds == 16
    chunks = llm.stream(PROMPT, rows=8, **options)
    assert [entry for chunk in chunks for entry in chunk.logprobs] == expected.logprobs

    logits = llm.logits(PROMPT + reply.tokens)[len(PROMPT) - 1 : -1]
    table = scipy.special.log_softmax(logits.astype(np.float64), axis=1)
    close = functools.partial(pytest.approx, abs=SOFTMAX_ROUNDING)
    for token, entry, row in zip(reply.tokens, reply.logprobs, table, strict=True):
        assert (entry.token, entry.logprob) == (token, close(row[token]))
        best = np.argsort(-row, kind="stable")[:count]
        assert entry.top == [(other, close(row[other])) for other in best]


def test_the_shortlist_gives_the_token_of_the_exact_sums_in_a_real_vocabulary(tmp_path):
    """Any top_k takes the exact sums, and one as large as the vocabulary leaves nothing out."""
    size = 152_000
    llm = load(save_model(tmp_path, make_model(vocab_size=size), tokenizer=False), quantize="q8")
    for temperature, top_p, min_p in [(1, 0.95, 0), (0.3, 0.8, 0), (0.6, 1, 0.02), (2, 0.05, 0)]:
        options = {"temperature": temperature, "top_p": top_p, "min_p": min_p, "seed": 1}
        quick, exact = (
            llm.generate(PROMPT, top_k=top_k, max_tokens=25, ignore_eos=True, **options).tokens
            for top_k in (0, size)
        )
        assert quick == exact
        assert max(quick) > size / 2
