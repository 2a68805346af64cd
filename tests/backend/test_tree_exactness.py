"""A row's logits depend only on the tokens on its path, bit for bit."""

import random

import numpy as np
import pytest

import kapitsa
from kapitsa import _core
from kapitsa._engine.target import load_target
from support.llms import ISAS, load, path_to
from support.tiny import SMOL, VOCABULARY

# Rows and history. KV blocks hold 64 tokens: trees end before, on and beyond their edges.
TREES = [(1, 63), (2, 63), (3, 64), (5, 0), (8, 60), (13, 127), (17, 1), (33, 120), (64, 65)]


@pytest.fixture(params=ISAS)
def scorers(request, checkpoint):
    """For a thread count, a maker of empty sequences."""

    def with_threads(threads):
        backend = _core.cpu_backend(threads, request.param)
        backend.threads.pin(threads)  # or else it would use no more than there are cores
        model = load_target(str(checkpoint[0]), checkpoint[1], backend).builder.model
        return lambda: _core.Scorer(model, backend)

    return with_threads


def random_tokens(rng, count):
    return [rng.randrange(VOCABULARY) for _ in range(count)]


def random_tree(rng, rows):
    reach = rng.choice([2, 5, 64])  # from deep to bushy
    parents = [-1] + [rng.randrange(max(0, row - reach), row) for row in range(1, rows)]
    return _core.Tree(random_tokens(rng, rows), parents)


def tokens_to(tree, row):
    return [tree.tokens[at] for at in path_to(tree, row)]


def read(scorer, tokens, chunk):
    pieces = [tokens[at : at + chunk] for at in range(0, len(tokens), chunk)]
    return np.concatenate([scorer.read(piece, len(piece)) for piece in pieces])


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    assert np.ptp(expected) > 1
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def test_each_row_of_a_tree_equals_its_path_as_a_chain(scorers):
    fresh, rng = scorers(1), random.Random(1)
    for rows, length in TREES:
        history, tree = random_tokens(rng, length), random_tree(rng, rows)
        scorer = fresh()
        if history:
            read(scorer, history, rng.randint(1, 70))
        logits = scorer.branch(tree)
        for leaf in set(range(rows)) - set(tree.parents):
            path = path_to(tree, leaf)
            assert_same_bits(logits[path], fresh().read(history + tokens_to(tree, leaf), len(path)))


def test_chains_of_every_length_equal_one_row_at_a_time(scorers):
    fresh, tokens = scorers(1), random_tokens(random.Random(2), 94)
    expected = read(fresh(), tokens, 1)
    scorer = fresh()
    scorer.read(tokens[:30], 0)
    for rows in range(1, 65):
        chain = _core.Tree(tokens[30 : 30 + rows], range(-1, rows - 1))
        assert_same_bits(scorer.branch(chain), expected[30 : 30 + rows])


def test_prompt_chunking_changes_nothing(scorers):
    fresh, tokens = scorers(1), random_tokens(random.Random(3), 270)
    expected = read(fresh(), tokens, 1)
    for chunk in (2, 7, 16, 63, 64, 65, 270):
        assert_same_bits(read(fresh(), tokens, chunk), expected)


def test_thread_count_changes_nothing(scorers):
    def run(threads):
        rng, scorer = random.Random(4), scorers(threads)()
        passes = [scorer.read(random_tokens(rng, 140), 140)]
        passes += [scorer.branch(random_tree(rng, rows)) for rows in (1, 6, 19, 64)]
        return np.concatenate(passes)

    expected = run(1)
    for threads in (2, 3, 5, 16, 64):
        assert_same_bits(run(threads), expected)


def test_rejected_branches_leave_no_trace_round_after_round(scorers):
    fresh, rng = scorers(1), random.Random(5)
    scorer, tokens = fresh(), random_tokens(rng, 50)
    passes = [scorer.read(tokens, 50)]
    while len(tokens) < 200:
        rows = rng.randint(1, 64)
        tree, row = random_tree(rng, rows), rng.randrange(rows)
        passes.append(scorer.branch(tree)[path_to(tree, row)])
        scorer.commit(row)
        tokens += tokens_to(tree, row)
    plain = fresh()
    assert_same_bits(np.concatenate(passes), read(plain, tokens, 256))
    assert scorer.snapshot() == plain.snapshot()


@pytest.mark.parametrize("length", [1, 61])  # within the convolution's reach, and a block's edge
def test_any_commit_leaves_the_state_of_one_token_at_a_time(scorers, length):
    """A snapshot is the keys and values, the recurrent state and the convolution's history."""
    fresh, rng = scorers(1), random.Random(6)
    history = random_tokens(rng, length)
    tree = _core.Tree(random_tokens(rng, 12), [-1, 0, 0, 2, 1, 2, 5, 3, 6, 8, 0, 9])

    def committed(row):
        scorer = fresh()
        scorer.read(history, 0)
        scorer.branch(random_tree(rng, 5))  # of which nothing is accepted
        scorer.branch(tree)
        scorer.commit(row)
        return scorer

    snapshots = set()
    for row in range(12):
        plain, flushed, pending = fresh(), committed(row), committed(row)
        read(plain, history + tokens_to(tree, row), 1)
        snapshots.add(plain.snapshot())
        assert flushed.snapshot() == plain.snapshot()
        assert_same_bits(pending.read([7], 1), plain.read([7], 1))
        assert pending.snapshot() == plain.snapshot()
    assert len(snapshots) == 12


def test_a_real_quantised_model_is_exact_too():
    llm = load(SMOL, quantize="q4")
    history = llm.tokenize("A tree of guesses is checked in one pass. " * 7)[:58]
    tree = kapitsa.Tree(range(300, 320), [-1, 0, 0, 1, 2, 2, 3, 5, *range(6, 18)])
    logits = llm.logits(history, tree)
    for leaf in set(range(len(tree))) - set(tree.parents):
        chain = llm.logits(history + tokens_to(tree, leaf))
        assert_same_bits(logits[path_to(tree, leaf)], chain[len(history) :])
    assert_same_bits(llm.logits(history, kapitsa.Tree([300], [-1])), logits[:1])


def test_every_vector_instruction_set_gives_the_same_bits(checkpoint):
    """`portable` has no FMA on x86, and stands in only where there is nothing else."""
    tokens = random_tokens(random.Random(7), 45)

    def logits(isa, chunk):
        backend = _core.cpu_backend(1, isa)
        model = load_target(str(checkpoint[0]), checkpoint[1], backend).builder.model
        return read(_core.Scorer(model, backend), tokens, chunk)

    isas = _core.cpu_isas()[:-1] or ["portable"]
    expected = logits(isas[0], len(tokens))
    for chunk, isa in enumerate(isas, 6):
        assert_same_bits(logits(isa, chunk), expected)
