import os

import pytest

from kapitsa import _core
from support.emulation import Emulation
from support.gpu_rig import Rig


@pytest.fixture(scope="session")
def emulation():
    return Emulation.build()


@pytest.fixture(scope="session")
def on_metal(request):
    """Calls a function where kapitsa has Metal: a Mac's, the GPU rig or the emulation."""
    if os.environ.get("KAPITSA_TEST_GPU"):
        return Rig.build().call
    if _core.metal_present():
        return lambda function, *arguments: function(*arguments)
    return request.getfixturevalue("emulation").call


@pytest.fixture(scope="session")
def targets(tmp_path_factory):
    """Folders of tiny models. The hybrids have MTP heads."""
    from support.qwen4 import MtpHead  # these import torch
    from support.tiny import (
        GEMMA4,
        GEMMA4_MOE,
        HYBRID,
        HYBRID_MOE,
        MOE,
        QWEN4_MOE,
        make_model,
        save_model,
    )
    from support.trained import add_mtp_head

    families = {"llama": "llama", "moe": MOE, "hybrid": HYBRID, "hybrid-moe": HYBRID_MOE}
    families |= {
        "smollm3": "smollm3",
        "granite": "granitemoeshared",
        "gpt-oss": "gpt_oss",
        "ministral3": "ministral3",
        "lfm2-moe": "lfm2_moe",
        "lfm3": "lfm3",
    }
    folders = {
        name: save_model(tmp_path_factory.mktemp(name), make_model(family))
        for name, family in families.items()
    }
    folders["gemma4"] = save_model(
        tmp_path_factory.mktemp("gemma4"), make_model(GEMMA4, **GEMMA4_MOE)
    )
    sizes = {"indexer_n_heads": 8}  # so many that few groups come near a tie
    qwen4 = make_model(QWEN4_MOE, **sizes)
    folder = save_model(tmp_path_factory.mktemp("qwen4") / "model", qwen4)
    folders["qwen4"] = MtpHead(qwen4, **sizes).add_to(folder)
    for name in ("hybrid", "hybrid-moe"):
        add_mtp_head(folders[name])
    return folders


@pytest.fixture(scope="session")
def block_drafters(tmp_path_factory, targets):
    """A folder for each kind of block drafter and each target."""
    from support.trained import KINDS, save_drafter

    return {
        (kind, name): save_drafter(tmp_path_factory.mktemp(kind), target, kind)
        for kind in KINDS
        for name, target in targets.items()
        if name not in ("smollm3", "granite", "lfm2-moe", "lfm3", "qwen4")
    }
