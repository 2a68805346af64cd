import shutil

import pytest

from support.checkpoints import logits
from support.tiny import save_model


@pytest.fixture(scope="session")
def _sharded(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("sharded"), max_shard_size="200KB")


@pytest.fixture
def sharded(_sharded, tmp_path):
    """The tiny model in several shards, to change."""
    return shutil.copytree(_sharded, tmp_path / "shards")


@pytest.fixture(scope="session")
def expected(tiny):
    return logits(tiny)
