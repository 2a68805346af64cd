"""The tree descriptor and kf_accept."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kapitsa import KapitsaError, Tree, kf_accept
from support.llms import path_to

ME, LOVE, LIKE, CATS, YOU, STOP = range(6)
EXAMPLE = Tree([ME, LOVE, LIKE, CATS, YOU], [-1, 0, 0, 2, 2])


@st.composite
def trees(draw):
    rows = draw(st.integers(1, 64))
    parents = [-1] + [draw(st.integers(max(0, row - 4), row - 1)) for row in range(1, rows)]
    return Tree([draw(st.integers(0, 2)) for _ in parents], parents)


def test_depths_and_masks_of_the_example():
    assert EXAMPLE.depths == [0, 1, 1, 2, 2]
    assert EXAMPLE.masks == [0b1, 0b11, 0b101, 0b1101, 0b10101]


def test_accepting_follows_the_targets_choices():
    assert kf_accept(EXAMPLE, [LIKE, YOU, CATS, STOP, ME]) == ([0, 2, 3], STOP)
    assert kf_accept(EXAMPLE, [LOVE, CATS, CATS, STOP, ME]) == ([0, 1], CATS)
    assert kf_accept(EXAMPLE, [CATS] * 5) == ([0], CATS)


def test_the_longest_chain_uses_every_bit():
    chain = Tree([7] * 64, range(-1, 63))
    assert chain.masks[-1] == 2**64 - 1
    assert kf_accept(chain, [7] * 64) == (list(range(64)), 7)


@given(trees())
def test_a_row_sees_itself_and_its_ancestors(tree):
    paths = [path_to(tree, row) for row in range(len(tree))]
    assert tree.depths == [len(path) - 1 for path in paths]
    assert tree.masks == [sum(1 << row for row in path) for path in paths]


@given(trees(), st.data())
def test_accepting_equals_a_plain_walk(tree, data):
    choices = data.draw(st.lists(st.integers(0, 2), min_size=len(tree), max_size=len(tree)))
    edges, path = list(zip(tree.parents, tree.tokens, strict=True)), [0]
    while (wanted := (path[-1], choices[path[-1]])) in edges:
        path.append(edges.index(wanted))
    assert kf_accept(tree, choices) == (path, choices[path[-1]])


def test_trees_are_values():
    copy = pickle.loads(pickle.dumps(EXAMPLE))
    copy.tokens.clear()
    assert {copy} == {EXAMPLE}
    assert copy != Tree(EXAMPLE.tokens, [-1, 0, 0, 1, 2])


@pytest.mark.parametrize(
    ("tokens", "parents", "cause"),
    [
        ([], [], "1 to 64 rows"),
        ([1] * 65, range(-1, 64), "not 65"),
        ([1, 2], [-1], "2 tokens and 1 parents"),
        ([1], [0], "row 0"),
        ([1, 2], [-1, -1], "row 1"),
        ([1, 2], [-1, 1], "row 1"),
        ([1, 2, 3], [-1, 2, 0], "row 1"),
        ([1, -2], [-1, 0], "negative"),
        ([2**31], [-1], "out of range"),
        ([1.5], [-1], "tokens"),
        ({2, 1}, [-1, 0], "tokens"),
        ([1], None, "parents"),
    ],
)
def test_a_malformed_tree_is_refused(tokens, parents, cause):
    with pytest.raises(KapitsaError, match=cause):
        Tree(tokens, parents)


@pytest.mark.parametrize(
    ("tree", "choices", "cause"),
    [(EXAMPLE, [1], "5 rows"), (EXAMPLE, [-1] * 5, "negative"), ([1], [1], "Tree")],
)
def test_bad_choices_are_refused(tree, choices, cause):
    with pytest.raises(KapitsaError, match=cause):
        kf_accept(tree, choices)
