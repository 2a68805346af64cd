"""Sequences share a drafter's passes, and each gets the guesses that it would get alone."""

import pytest

from support.llms import PROMPT, load, outcome, set_clock
from support.tiny import HYBRID, make_cousin, make_model, save_model

PROMPTS = [PROMPT, PROMPT[:1], PROMPT[::-1] * 5, PROMPT[2:]]
SAMPLED = {"max_tokens": 24, "ignore_eos": True, "temperature": 0.1, "seed": 5, "logprobs": 1}


@pytest.fixture(scope="module", params=["qwen3", HYBRID])
def pair(request, tmp_path_factory):
    target = save_model(tmp_path_factory.mktemp("target"), make_model(request.param))
    return target, save_model(tmp_path_factory.mktemp("draft"), make_cousin(request.param))


@pytest.mark.parametrize("shape", [{"chain": True}, {"accept": "ratio"}], ids=["best", "drawn"])
def test_a_draft_models_chains_have_the_same_bits(pair, shape):
    llm, options = load(*pair, cache_mb=0), SAMPLED | shape | {"rows": 3, "trace": True}
    for prompt, reply in zip(PROMPTS, llm.generate_batch(PROMPTS, **options), strict=True):
        alone = llm.generate(prompt, **options)
        assert reply.stats.accepted > 0
        assert [(r.tree, r.draft_probs) for r in reply.rounds] == [
            (r.tree, r.draft_probs) for r in alone.rounds
        ]


def test_the_target_is_a_perfect_drafter_for_each_of_its_trees(pair):
    llm = load(pair[0], pair[0])
    for reply in llm.generate_batch(PROMPTS, rows=8, trace=True, **SAMPLED):
        assert reply.stats.accepted >= reply.stats.rounds - 1
        assert all(item.path[-1] not in item.tree.parents for item in reply.rounds[:-1])


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.3, "top_p": 0.8, "repetition_penalty": 1.3}], ids=str
)
def test_replies_that_the_budget_sizes_equal_plain_decoding(pair, sampling):
    llm, options = set_clock(load(pair[0], [pair[1], "context"], threads=3)), SAMPLED | sampling
    replies = llm.generate_batch(PROMPTS, **options)
    plain = [llm.generate(prompt, speculate=False, **options) for prompt in PROMPTS]
    assert [*map(outcome, replies)] == [*map(outcome, plain)]
    assert all(reply.stats.drafted > 0 for reply in replies)
