import shutil

import pytest

from support.checkpoints import logits
from support.mock_hub import MockHub
from support.tiny import save_model


@pytest.fixture(scope="session")
def _sharded(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("sharded"), max_shard_size="200KB")


@pytest.fixture
def sharded(_sharded, tmp_path):
    """The tiny model in several shards, to change."""
    return shutil.copytree(_sharded, tmp_path / "shards")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock, which is the only hub that this process knows meanwhile."""
    server = MockHub()
    server.serve_this_process(monkeypatch, tmp_path / "hf" / "hub")
    yield server
    server.stop()


@pytest.fixture(scope="session")
def expected(tiny):
    return logits(tiny)
