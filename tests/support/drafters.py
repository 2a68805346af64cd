"""Loading for a test, a drafter that follows a script, and ways to look inside an LLM.

The process that emulates Metal imports this, so it must not import torch.
"""

import itertools

import kapitsa
from kapitsa import _core

PROMPT = [5, 17, 203, 44, 9, 310, 77]
VOCABULARY = 320


class Scripted(kapitsa.Drafter):
    """Knows the text to come, and is right for the first `right` tokens of each round.

    `decoys` wrong guesses rank above each right one, which puts it off the first branch. `wrong`
    is the token to guess when it is to be wrong.
    """

    def __init__(self, script=(), right=64, decoys=0, wrong=None):
        self.follow(script, right, decoys, wrong)

    def follow(self, script, right=64, decoys=0, wrong=None):
        self.script, self.right, self.decoys, self.wrong = list(script), right, decoys, wrong

    def propose(self, context, path):
        at = len(context) + len(path)
        if at >= len(self.script) or self.script[len(context) : at] != list(path):
            return []
        truth = self.script[at]
        if len(path) >= self.right:
            return [((truth + 1) % VOCABULARY if self.wrong is None else self.wrong, 0.9)]
        share = 0.9 / (self.decoys + 1)
        decoys = [((truth + n) % VOCABULARY, share * 1.05) for n in range(1, self.decoys + 1)]
        return [*decoys, (truth, share)]


def load(model, draft="none", **options):
    """Unless told otherwise: no drafter, exact weights and one thread."""
    return kapitsa.load(model, draft=draft, **({"quantize": "none", "threads": 1} | options))


def engine_of(llm):
    return llm._generation.shared.engine


def set_clock(llm, clock=None):
    """Gives the LLM a new engine, without a prefix cache, that reads milliseconds from `clock`.

    By default every reading is one later than the last, so drafting takes time and rows do not.
    """
    parts = llm._parts
    drafters = [make() for _, make in parts.drafters]
    clock = clock or itertools.count(0.0).__next__
    llm._generation.shared.engine = _core.Engine(
        parts.model, parts.backend, drafters, parts.context, clock
    )
    return llm


def path_lengths(reply):
    return [len(item.path) for item in reply.rounds]


def outcome(reply):
    """All of a reply that speculation must leave as it is."""
    return reply.tokens, reply.text, reply.logprobs, reply.finish_reason


def path_to(tree, row):
    """The rows from the anchor to this one."""
    parents, rows = tree.parents, []
    while row >= 0:
        rows.insert(0, row)
        row = parents[row]
    return rows
