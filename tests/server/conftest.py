import functools

import pytest

from support.agent import save_agent
from support.llms import load
from support.serving import serving


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """Gives the folder of a tiny chat model."""
    return functools.cache(lambda *kind: save_agent(tmp_path_factory.mktemp("agent"), *kind))


@pytest.fixture(scope="session")
def cold(agent):
    """The model of `server`, with no drafter and no cache."""
    return load(agent(), cache_mb=0)


@pytest.fixture(scope="module")
def server(agent):
    with serving(load(agent(), "context")) as running:
        yield running
