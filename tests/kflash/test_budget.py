"""KfBudget, driven as someone else's forward pass would drive it."""

import itertools
import math
import random
import statistics

import pytest

from kapitsa import KapitsaError, KfBudget, Tree
from support.llms import path_to

EXPECTED, COST = {2: 1.5, 4: 2.5, 8: 2.8}, {2: 4, 4: 6, 8: 10}


def chain(rows):
    return Tree(range(rows), range(-1, rows - 1))


def accepted(rng, rates):
    """The path through a chain whose rows after the anchor are right at these rates."""
    hits = itertools.takewhile(lambda rate: rng.random() < rate, rates)
    return range(1 + len(list(hits)))


def sizes_chosen(budget, rate, cost_ms, rounds=300):
    rng, sizes = random.Random(0), []
    for _ in range(rounds):
        tree, probabilities = budget.prune(chain(64), [0.8] * 64)
        path = accepted(rng, [rate] * (len(tree) - 1))
        budget.observe(tree, probabilities, path, cost_ms(len(tree)) / 1000)
        sizes.append(len(tree))
    return sizes


@pytest.mark.parametrize(("rate", "rows"), [(None, 4), (0.3, 4), (0.05, 8), (0.6, 2), (0, 8)])
def test_the_worked_table(rate, rows):
    assert KfBudget.best_rows(expected=EXPECTED, cost_ms=COST, rate=rate) == rows


def test_a_tie_goes_to_the_smaller_tree():
    assert KfBudget.best_rows({4: 2, 2: 1}, {4: 8, 2: 4}) == 2
    assert KfBudget.best_rows({4: 2, 2: 1}, {4: 8, 2: 4}, rate=0.25) == 2


@pytest.mark.parametrize(
    ("counts", "wide", "allowed"),
    [
        ([8, 16, 32], 64, [1, 8, 16, 32]),
        ([32, 8, 16, 8], 16, [1, 8, 16]),
        ({8, 16, 32}, 0, [1, 8]),
        (range(1, 65), 0, list(range(1, 9))),
    ],
)
def test_only_allowed_sizes_are_chosen(counts, wide, allowed):
    budget = KfBudget()
    budget.set_rows(counts)
    budget.set_wide(wide)
    assert budget.allowed_rows == allowed
    assert max(sizes_chosen(budget, 0.99, lambda rows: 10 + 0.01 * rows)) == allowed[-1]
    assert set(sizes_chosen(budget, 0.6, lambda rows: 10 + rows)) <= set(allowed)


@pytest.mark.parametrize(("rate", "row_ms"), [(0.05, 3), (0.5, 2), (0.7, 1), (0.9, 0.3)])
def test_it_settles_near_the_fastest_size(rate, row_ms):
    def speed(sizes):
        tokens = sum((1 - rate**rows) / (1 - rate) for rows in sizes)
        return tokens / sum(10 + row_ms * rows for rows in sizes)

    sizes = sizes_chosen(KfBudget(), rate, lambda rows: 10 + row_ms * rows, rounds=800)
    assert speed(sizes[400:]) > 0.95 * max(speed([rows]) for rows in range(1, 65))


def test_it_finds_out_by_itself_whether_bytes_or_rows_are_the_cost():
    """A pass takes the longer of reading its weights and multiplying its rows. At 2 bits there is
    half as much to read, and as much to multiply. The budget is told of neither."""
    chosen = []
    for reading_ms in (24, 12):

        def cost_ms(rows, reading_ms=reading_ms):
            return max(reading_ms, 4 * rows)

        def speed(sizes):
            return sum((1 - 0.7**rows) / 0.3 for rows in sizes) / sum(map(cost_ms, sizes))

        sizes = sizes_chosen(KfBudget(), 0.7, cost_ms, rounds=800)[400:]
        assert speed(sizes) > 0.95 * max(speed([rows]) for rows in range(1, 65))
        chosen.append(statistics.mode(sizes))
    assert chosen == [6, 3]


def test_it_keeps_probing_after_it_has_stopped_drafting():
    sizes = sizes_chosen(KfBudget(), 0, lambda rows: 10 + 3 * rows)[100:]
    assert 0.9 * len(sizes) < sizes.count(1) < len(sizes)


def test_it_learns_a_miscalibrated_drafters_true_rate_at_each_depth():
    budget, rng, rates = KfBudget(), random.Random(1), [0.9, 0.6, 0.3]
    assert budget.calibrated(0.8) == pytest.approx(0.8, abs=0.01)
    for _ in range(3000):
        budget.observe(chain(4), [1, 0.8, 0.8, 0.8], accepted(rng, rates), 0.01)
    assert [budget.calibrated(0.8, depth) for depth in (1, 2, 3)] == pytest.approx(rates, abs=0.05)


def test_children_of_rejected_rows_teach_nothing():
    shallow, deep = KfBudget(), KfBudget()
    for _ in range(100):
        shallow.observe(Tree([0, 1, 2], [-1, 0, 0]), [1, 0.6, 0.3], [0, 2], 0.01)
        deep.observe(Tree(range(5), [-1, 0, 0, 1, 3]), [1, 0.6, 0.3, 0.9, 0.1], [0, 2], 0.01)
    for point in itertools.product([0.1, 0.3, 0.6, 0.9], [1, 2, 3]):
        assert deep.calibrated(*point) == shallow.calibrated(*point)
    assert deep.calibrated(0.3) > 0.45


def test_siblings_keep_their_order_even_when_the_outcomes_reverse_it():
    budget, tree = KfBudget(), Tree([0, 1, 2, 3], [-1, 0, 0, 0])
    for _ in range(300):
        budget.observe(tree, [1, 0.1, 0.6, 0.3], [0, 1], 0.01)
    curve = [budget.calibrated(step / 50) for step in range(51)]
    assert all(low < high for low, high in itertools.pairwise(curve))
    assert budget.prune(tree, [1, 0.1, 0.6, 0.3])[0].tokens == [0, 2, 3, 1]


def test_it_learns_costs_and_their_growth_with_the_context():
    def cost(rows, context):
        return 20 + 0.5 * rows + 2 * max(0, rows - 8) + context / 1000 * (6 + 0.2 * rows)

    budget, rng = KfBudget(), random.Random(2)
    assert budget.cost_ms(1) is None
    for _ in range(600):
        rows, context = rng.randint(1, 32), rng.randrange(4000)
        seconds = cost(rows, context) * rng.uniform(0.97, 1.03) / 1000
        budget.observe(chain(rows), [0.5] * rows, [0], seconds, context)
    for point in itertools.product([1, 4, 8, 16, 32], [0, 1000, 4000]):
        assert budget.cost_ms(*point) == pytest.approx(cost(*point), rel=0.05)


def test_the_rate_comes_after_a_few_rounds():
    budget, rates = KfBudget(), []
    for _ in range(20):
        budget.observe(chain(3), [1, 0.5, 0.5], [0, 1, 2], 0.01)
        rates.append(budget.rate)
    assert (rates[0], rates[-1]) == (None, pytest.approx(0.3))


@pytest.mark.parametrize("seed", range(30))
def test_pruning_keeps_the_best_tree_of_its_size(seed):
    rng, budget = random.Random(seed), KfBudget()
    parents = [-1] + [rng.randrange(row) for row in range(1, 11)]
    tree = Tree(range(11), parents)  # a row's token is its number
    raw = [1] + [rng.uniform(0.3, 0.98) / parents.count(parent) for parent in parents[1:]]
    weights = [
        math.prod(budget.calibrated(raw[at], tree.depths[at]) for at in path_to(tree, row)[1:])
        for row in range(11)
    ]
    kept, probabilities = budget.prune(tree, raw)
    assert len(kept) > 1
    assert probabilities == pytest.approx([raw[row] for row in kept.tokens])
    assert [kept.tokens[at] for at in kept.parents[1:]] == [parents[r] for r in kept.tokens[1:]]
    for size in range(1, len(kept) + 1):
        subsets = itertools.combinations(range(11), size)
        closed = [rows for rows in subsets if all(parents[row] in (-1, *rows) for row in rows)]
        best = max(sum(weights[row] for row in rows) for rows in closed)
        assert sum(weights[row] for row in kept.tokens[:size]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("best_rows", ({}, {}), "at least one"),
        ("best_rows", ({2: 1}, {4: 1}), "sizes"),
        ("best_rows", ({2: 1}, {2: 0}), "cost_ms"),
        ("best_rows", ({65: 1}, {65: 1}), "65"),
        ("best_rows", ([1], [1]), "expected"),
        ("best_rows", (EXPECTED, COST, math.nan), "rate"),
        ("set_rows", ([],), "at least one"),
        ("set_rows", ([0],), "not 0"),
        ("set_rows", (8,), "counts"),
        ("set_wide", (65,), "65"),
        ("calibrated", (1.5,), "probability"),
        ("calibrated", (0.5, 0), "depth"),
        ("cost_ms", (0,), "rows"),
        ("cost_ms", (1, -1), "context"),
        ("prune", (chain(2), [1]), "2 rows"),
        ("prune", (chain(2), [1, math.nan]), "row 1"),
        ("observe", (chain(3), [1] * 3, [], 1), "row 0"),
        ("observe", (chain(3), [1] * 3, [0, 2], 1), "not a child"),
        ("observe", (chain(3), [1] * 3, [0, 99], 1), "99"),
        ("observe", (chain(3), [1] * 3, [0], 0), "time"),
    ],
)
def test_bad_arguments_are_named(method, arguments, cause):
    with pytest.raises(KapitsaError, match=cause):
        getattr(KfBudget(), method)(*arguments)
