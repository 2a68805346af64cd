"""Any model can draft, though a hybrid's state cannot be wound back."""

import pytest

from support.llms import PROMPT, load, outcome, set_clock
from support.tiny import HYBRID, HYBRID_MOE, MOE, make_cousin, make_model, save_model

GREEDY = {"max_tokens": 200, "ignore_eos": True, "logprobs": 1}
# A draft model offers only its best few tokens, so sampling must stay among them.
SEEDED = GREEDY | {"temperature": 0.1, "seed": 5}


@pytest.fixture(scope="module", params=[MOE, HYBRID, HYBRID_MOE])
def pair(request, tmp_path_factory):
    """A target, and its cousin as the drafter."""
    target = save_model(tmp_path_factory.mktemp("target"), make_model(request.param))
    return target, save_model(tmp_path_factory.mktemp("draft"), make_cousin(request.param))


@pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_the_target_is_a_perfect_drafter_for_itself(pair, options):
    llm = set_clock(load(pair[0], pair[0]))
    reply = llm.generate(PROMPT, rows=8, trace=True, **options)
    assert outcome(reply) == outcome(llm.generate(PROMPT, speculate=False, **options))
    for item in reply.rounds:  # so a path ends only where the tree does
        assert item.path[-1] not in item.tree.parents or item is reply.rounds[-1]
    assert reply.stats.accepted >= reply.stats.rounds - 1


def test_rejected_guesses_leave_no_trace_in_the_drafter(pair):
    """Each row's best child is the drafter's own choice after reading that path afresh."""
    llm, drafter = set_clock(load(*pair)), load(pair[1])
    options = GREEDY | {"max_tokens": 80}
    reply = llm.generate(PROMPT, rows=12, trace=True, **options)
    assert outcome(reply) == outcome(llm.generate(PROMPT, speculate=False, **options))
    history, off_first_branch = list(PROMPT), 0
    for item in reply.rounds:
        tree = item.tree
        best = drafter.logits(history, tree).argmax(axis=1)
        for row in set(tree.parents[1:]):
            assert tree.tokens[tree.parents.index(row)] == best[row]
        off_first_branch += item.path != list(range(len(item.path)))
        history += [tree.tokens[row] for row in item.path]
    assert off_first_branch > 3


def test_families_may_be_mixed(pair, tiny):
    for target, draft in [(pair[0], tiny), (tiny, pair[0])]:
        llm = load(target, [draft, "context"], cache_mb=0)
        reply = llm.generate(PROMPT, rows=6, **SEEDED)
        assert outcome(reply) == outcome(llm.generate(PROMPT, speculate=False, **SEEDED))
        assert reply.stats.accepted > 0


@pytest.mark.parametrize("family", ["lfm2_moe", "lfm3", "qwen4_moe_text"])
def test_other_kinds_of_state_in_the_target_its_drafter_and_their_snapshots(tmp_path, family):
    target = save_model(tmp_path / "target", make_model(family))
    llm = load(target, save_model(tmp_path / "cousin", make_cousin(family)), cache_mb=16)
    plain, options = load(target, cache_mb=0), {"max_tokens": 24, "ignore_eos": True, "logprobs": 1}
    prompts = [PROMPT * 6, PROMPT[::-1]]
    for turn in range(2):
        replies = llm.generate_batch(prompts, rows=8, **options)
        assert list(map(outcome, replies)) == [
            outcome(plain.generate(p, **options)) for p in prompts
        ]
        assert replies[0].stats.accepted > 0
        assert (replies[0].stats.cached_tokens > 0) == (turn > 0)
        prompts = [[*p, *reply.tokens, 7] for p, reply in zip(prompts, replies, strict=True)]
