"""Sequences share a drafter's passes, and each gets the guesses that it would get alone."""

import pytest

import kapitsa
from support.llms import PROMPT, engine_of, load, outcome, pin_threads, request_of, set_clock
from support.tiny import HYBRID, make_cousin, make_model, save_model
from support.trained import save_drafter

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
    llm = pin_threads(set_clock(load(pair[0], [pair[1], "context"], threads=3)))
    options = SAMPLED | sampling
    replies = llm.generate_batch(PROMPTS, **options)
    plain = [llm.generate(prompt, speculate=False, **options) for prompt in PROMPTS]
    assert [*map(outcome, replies)] == [*map(outcome, plain)]
    assert all(reply.stats.drafted > 0 for reply in replies)


class FailingMidway(kapitsa.Drafter):
    """For one prompt, once the other drafters have taken a step of the round."""

    def propose(self, context, path):
        if path and context[0] == PROMPTS[2][0] and len(context) > len(PROMPTS[2]) + 3:
            raise LookupError("no more")
        return []


@pytest.mark.parametrize("shape", [{"rows": 8}, {}], ids=["pinned", "budget"])
def test_one_that_ends_fails_or_is_cancelled_leaves_the_others_their_replies(pair, tmp_path, shape):
    drafters = [pair[0], save_drafter(tmp_path, pair[0], "dflash2"), FailingMidway()]
    llm = set_clock(load(pair[0], drafters))
    engine, options = engine_of(llm), SAMPLED | {"temperature": 0, "max_tokens": 60}
    jobs = [*zip(PROMPTS, (60, 6, 60, 60), strict=True), (PROMPT[3:], 60)]
    ids = [engine.add(request_of(llm, p, options | shape | {"max_tokens": n})) for p, n in jobs]
    for step in range(200):
        if step == 7:
            engine.cancel(ids[3])
        try:
            engine.step()
        except LookupError:
            assert engine.failed() == [ids[2]]
            engine.cancel(ids[2])
            ids[2] = None
    assert ids[2] is None
    outputs = {at: engine.take(ids[at]).tokens for at in (0, 1, 4)}
    assert (engine.kv_blocks_in_use, engine.busy()) == (0, False)
    for at, tokens in outputs.items():
        plain = options | {"max_tokens": jobs[at][1], "speculate": False}
        assert tokens == llm.generate(jobs[at][0], **plain).tokens
