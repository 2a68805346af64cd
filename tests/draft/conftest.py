import functools

import pytest

from support.tiny import make_model, save_model
from support.trained import add_mtp_head


@pytest.fixture(scope="session")
def targets(tmp_path_factory):
    """For a family: the folder of a model with four layers, and the model. Hybrids have MTP."""

    @functools.cache
    def target(family="qwen3"):
        model = make_model(family, num_hidden_layers=4)
        folder = save_model(tmp_path_factory.mktemp(family), model)
        return add_mtp_head(folder) if family.startswith("qwen3_5") else folder, model

    return target
