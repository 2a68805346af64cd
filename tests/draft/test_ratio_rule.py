"""accept="ratio" keeps the target's distribution, whatever the drafter and the chain's length."""

import itertools
import random

import numpy as np
import pytest

import kapitsa
from support.checkpoints import IDS
from support.distributions import assert_drawn_from, distribution
from support.llms import load, set_clock
from support.tiny import make_model, save_model
from support.trained import save_drafter

TOKENS = 4
LENGTH = 4  # the prompt's pass gives the first, and a round drafts up to two more
REPLIES = 1500


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two models with so few tokens that a reply's whole distribution can be listed."""
    models = [make_model(seed=seed, vocab_size=TOKENS, num_hidden_layers=1) for seed in (0, 1)]
    return [save_model(tmp_path_factory.mktemp("few"), m, tokenizer=False) for m in models]


class Fixed(kapitsa.Drafter):
    """Leaves most tokens out, and its probabilities do not add up to one."""

    def propose(self, context, path):
        return [(2, 0.4), (len(path), 0.1)] if len(path) < 2 else []


def assert_keeps_the_distribution(llm, sampling, **options):
    texts = list(itertools.product(range(TOKENS), repeat=LENGTH))
    after = {
        start: distribution(llm.logits([2, *start])[-1], sampling)
        for start in {text[:end] for text in texts for end in range(LENGTH)}
    }
    expected = [np.prod([after[text[:at]][text[at]] for at in range(LENGTH)]) for text in texts]
    options |= sampling | {"accept": "ratio", "max_tokens": LENGTH, "ignore_eos": True}
    replies = [llm.generate([2], seed=seed, trace=True, **options) for seed in range(REPLIES)]
    number = {text: at for at, text in enumerate(texts)}
    assert_drawn_from([number[tuple(reply.tokens)] for reply in replies], np.array(expected))

    drafted = sum(reply.stats.drafted for reply in replies)
    assert drafted > REPLIES
    assert 0.1 * drafted < sum(reply.stats.accepted for reply in replies) < 0.9 * drafted
    return {len(item.tree) for reply in replies for item in reply.rounds}


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 2.0, "top_k": 3}, {"temperature": 2.5, "top_p": 0.8}],
    ids=str,
)
def test_with_a_draft_model(pair, sampling):
    assert_keeps_the_distribution(load(*pair), sampling, rows=3)


def test_with_several_drafters_of_other_kinds(pair, tmp_path):
    block = save_drafter(tmp_path, pair[0], "dflash2", selector_top_k=3, target_layer_ids=[-1])
    llm = load(pair[0], [block, Fixed(), "context"])
    assert_keeps_the_distribution(llm, {"temperature": 2.0, "min_p": 0.1}, rows=3)


class Timer(kapitsa.Drafter):
    """A clock under which a pass takes a few times as long as a draft step, and both vary."""

    def __init__(self):
        self._now, self._dice = 0.0, random.Random(0)

    def propose(self, context, path):
        return []

    def commit(self, *_):
        self._now += 5

    def __call__(self):
        self._now += self._dice.expovariate(1)
        return self._now


def test_with_the_budget_choosing_the_length(pair):
    timer = Timer()
    llm = set_clock(load(pair[0], [pair[1], timer]), timer)
    assert len(assert_keeps_the_distribution(llm, {"temperature": 2.0})) > 2


def test_a_perfect_drafter_is_always_accepted(pair):
    options = {"temperature": 1.0, "seed": 0, "max_tokens": 201, "ignore_eos": True}
    stats = load(pair[0], pair[0]).generate([2], accept="ratio", rows=5, **options).stats
    assert stats.accepted == stats.drafted == 160


def test_at_temperature_zero_it_is_greedy(tiny):
    llm, options = load(tiny, tiny), {"max_tokens": 30, "ignore_eos": True}
    reply = llm.generate(IDS, accept="ratio", rows=4, **options)
    assert reply.tokens == llm.generate(IDS, speculate=False, **options).tokens
    assert reply.stats.accepted > 0
