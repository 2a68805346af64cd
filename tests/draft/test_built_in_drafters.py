"""The context drafter and model drafters, alone and together."""

import random

import pytest
import scipy.special
import torch

from support.distributions import SOFTMAX_ROUNDING
from support.drafters import Scripted
from support.llms import PROMPT, load, outcome, path_lengths, path_to, set_clock
from support.tiny import make_cousin, make_model, save_model

WINDOW, OPENING = 1024, 32  # of a draft model
GREEDY = {"max_tokens": 1000, "ignore_eos": True}
SEEDED = GREEDY | {"temperature": 0.4, "top_k": 8, "seed": 7}
each_sampling = pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])


@pytest.fixture(scope="module")
def cousin(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("cousin"), make_cousin())


@each_sampling
@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("context", 12),
        ("model", 12),
        ("model", None),
        ("context model", 12),
        ("context model", None),
    ],
)
def test_replies_equal_plain_decoding(tiny, cousin, options, rows, names):
    llm = set_clock(load(tiny, [cousin if name == "model" else name for name in names.split()]))
    reply = llm.generate(PROMPT, rows=rows, **options)
    assert outcome(reply) == outcome(llm.generate(PROMPT, speculate=False, **options))
    assert 100 < reply.stats.accepted < reply.stats.drafted


@each_sampling
def test_the_target_as_its_own_drafter_is_right_round_after_round(tiny, options):
    """With two rows only its first choice is tried, so it must add the target's own noise."""
    options = options | {"max_tokens": WINDOW - 20 * len(PROMPT)}
    reply = load(tiny, tiny).generate(PROMPT * 20, rows=2, trace=True, **options)
    assert set(path_lengths(reply)[:-1]) == {2}


@each_sampling
def test_a_confident_target_as_its_own_drafter_fills_the_tree(tmp_path, options):
    model = make_model()
    with torch.no_grad():
        model.lm_head.weight *= 30
    folder = save_model(tmp_path, model)
    lengths = path_lengths(load(folder, folder).generate(PROMPT, rows=8, trace=True, **options))
    assert sum(lengths) / len(lengths) > 7


def test_a_models_draft_probs_are_its_softmax_on_every_branch(tiny, cousin):
    reply = load(tiny, cousin).generate(PROMPT, rows=16, trace=True, **GREEDY | {"max_tokens": 150})
    drafter, done = load(cousin), 0
    for item in reply.rounds:
        logits = drafter.logits(PROMPT + reply.tokens[:done], item.tree)
        expected = scipy.special.softmax(logits, axis=1)[item.tree.parents, item.tree.tokens]
        assert item.draft_probs[1:] == pytest.approx(expected[1:], abs=SOFTMAX_ROUNDING)
        done += len(item.path)
    assert any(item.path != list(range(len(item.path))) for item in reply.rounds)


def test_the_context_drafter_continues_a_passage_that_it_has_seen(tiny):
    start = load(tiny).generate(PROMPT, max_tokens=1).tokens
    passage = [*PROMPT, *start, 101, 102, 103]
    for padding in range(2, 320):  # until the reply starts as the passage did
        prompt = [*passage, padding, *PROMPT]
        reply = load(tiny, "context").generate(prompt, rows=4, max_tokens=5, trace=True)
        if reply.tokens[:1] == start:
            break
    tree = reply.rounds[0].tree
    assert [tree.tokens[row] for row in path_to(tree, len(tree) - 1)] == [*start, 101, 102, 103]


def test_the_context_drafter_recycles_the_targets_choices(tiny):
    llm = load(tiny, "context")
    options = GREEDY | {"max_tokens": 30, "rows": 16}
    first, second = llm.generate(PROMPT, **options), llm.generate(PROMPT, **options)
    assert second.tokens == first.tokens
    assert second.stats.rounds < first.stats.rounds / 1.5


def test_drafters_in_a_list_feed_one_tree_and_equal_guesses_merge(tiny):
    options = GREEDY | {"max_tokens": 100}
    script = PROMPT + load(tiny).generate(PROMPT, **options).tokens
    llm = load(tiny, [Scripted(script, right=0), Scripted(script, right=3), Scripted(script, 3)])
    reply = llm.generate(PROMPT, rows=16, trace=True, **options)
    assert PROMPT + reply.tokens == script
    assert {(len(item.tree), len(item.path)) for item in reply.rounds[:-1]} == {(8, 4)}


@pytest.mark.parametrize("cache_mb", [0, 64])
def test_a_draft_model_reads_the_opening_and_the_end_of_a_long_text(tmp_path, cache_mb):
    """The window moves within the first reply, and back for the last prompt."""
    folder = save_model(tmp_path, make_model(max_position_embeddings=4096))
    llm, text = (
        load(folder, folder, cache_mb=cache_mb),
        random.Random(0).choices(range(2, 300), k=1500),
    )
    for prompt in (text[: WINDOW - 9], text[:300], text, text[:1400]):
        reply = llm.generate(prompt, rows=2, trace=True, **GREEDY | {"max_tokens": 20})
        done = 1
        for item in reply.rounds:
            tokens = prompt + reply.tokens[:done]
            dropped = next(n for n in (0, WINDOW // 2) if len(tokens) - n <= WINDOW)
            seen = tokens[:OPENING] + tokens[OPENING + dropped :] if dropped else tokens
            logits = llm.logits(seen[:-1], item.tree)
            expected = scipy.special.softmax(logits[0])[item.tree.tokens[1]]
            assert item.draft_probs[1] == pytest.approx(expected, abs=SOFTMAX_ROUNDING)
            done += len(item.path)
