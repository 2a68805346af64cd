import pytest

from support.drafters import Scripted
from support.llms import PROMPT, load


@pytest.fixture(scope="session")
def plain(tiny):
    """The reference, which computes every prompt from its start."""
    return load(tiny, cache_mb=0)


@pytest.fixture
def drafter():
    return Scripted()


@pytest.fixture
def llm(tiny, drafter):
    return load(tiny, drafter)


@pytest.fixture
def rehearse(plain, drafter):
    """Returns the plain reply, and has the drafter follow it."""

    def run(options, prompt=PROMPT, **manner):
        reply = plain.generate(prompt, **options)
        drafter.follow(plain.tokenize(prompt) + reply.tokens, **manner)
        return reply

    return run
