"""Loading for a test, and ways to look inside an LLM and its replies.

The process that emulates Metal imports this, so it must not import torch.
"""

import itertools

import pytest

import kapitsa
from kapitsa import _core

PROMPT = [5, 17, 203, 44, 9, 310, 77]
VOCABULARY = 320
# The processor's best instruction set, and for make test-all its others too. Those that differ from
# another only in their integer products are left to the test that all give the same bits.
ISAS = [
    pytest.param(isa, marks=[pytest.mark.extended] * (n > 0))
    for n, isa in enumerate(_core.cpu_isas())
    if n == 0 or isa not in ("avx512bw", "avxvnni")
]


def load(model, draft="none", **options):
    """Unless told otherwise: no drafter, exact weights and one thread."""
    return kapitsa.load(model, draft=draft, **({"quantize": "none", "threads": 1} | options))


def pin_threads(llm):
    """Makes it use all of its threads. It would start with one for each core, and learn."""
    threads = llm._runtime.backend.threads
    threads.pin(threads.most)
    return llm


def engine_of(llm):
    """Once its worker has done all that it was asked to."""
    worker = llm._runtime.worker
    return worker.call(lambda: worker.engine)


def request_of(llm, prompt, options):
    """For a test that steps the engine itself."""
    return llm._runtime.prepare(prompt, options).request


def set_clock(llm, clock=None):
    """Gives the LLM a new engine, without a prefix cache, that reads milliseconds from `clock`.

    By default every reading is one later than the last, so drafting takes time and rows do not.
    """
    runtime = llm._runtime
    clock = clock or itertools.count(0.0).__next__
    runtime.worker.engine = runtime.builder.build(runtime.context, 0, clock)
    return llm


def path_lengths(reply):
    return [len(item.path) for item in reply.rounds]


def outcome(reply):
    """All of a reply that speculation must leave as it is."""
    return reply.tokens, reply.text, reply.logprobs, reply.finish_reason


def first_guesses(reply):
    """Deeper ones are chosen by what the budget has learned. These depend on the drafter alone."""
    tree, probabilities = reply.rounds[0].tree, reply.rounds[0].draft_probs
    best = max(range(1, len(tree)), key=lambda row: (tree.depths[row] == 1, probabilities[row]))
    return tree.tokens[best], probabilities[best]


def path_to(tree, row):
    """The rows from the anchor to this one."""
    parents, rows = tree.parents, []
    while row >= 0:
        rows.insert(0, row)
        row = parents[row]
    return rows
