"""The arguments of `load` are checked before anything is fetched."""

from pathlib import Path

import numpy as np
import pytest

from kapitsa import _core
from kapitsa._loading import hub
from support.checkpoints import refusal
from support.llms import load


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda repo, _: pytest.fail(f"asked the hub for {repo}"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantize", "q5"),
        ("quantize", None),
        ("device", "cuda"),
        ("threads", 0),
        ("threads", 1.5),
        ("threads", True),
        ("threads", 10**6),
        ("max_context", 0),
        ("max_context", -1),
        ("max_context", "8"),
        ("max_context", 2049),
        ("draft", None),
        ("draft", ""),
        ("draft", ["none", "context"]),
        ("draft", [["context"]]),
        ("draft", np.arange(3)),
        ("draft", Path("context")),
    ],
    ids=str,
)
def test_a_bad_option_is_named(tiny, name, value):
    assert name in refusal(tiny, **{name: value})


@pytest.mark.skipif(_core.metal_present(), reason="this machine has Metal")
def test_metal_is_refused_where_there_is_none(tiny):
    assert "device 'metal' is not available" in refusal(tiny, device="metal")


@pytest.mark.parametrize("model", [None, 7, "", b"folder"])
def test_a_model_must_be_a_name_or_a_path(model):
    assert "model must be a hub id or a path" in refusal(model)


@pytest.mark.parametrize(
    "model",
    ["./absent", "~nobody-here/x", "a/b/c", "two\nlines", "a\0b", "/" + "x" * 5000, Path("a/b")],
    ids=lambda model: ascii(model)[:20],
)
def test_a_path_to_nothing_is_not_sent_to_the_hub(model):
    assert "there is no model at" in refusal(model)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_one_file_of_a_model_points_to_its_folder(tiny, name):
    assert f"give its folder, {tiny}" in refusal(tiny / name)


def test_a_path_may_start_at_the_home_folder(tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny.parent))
    for model in (f"~/{tiny.name}", Path("~", tiny.name)):
        assert load(model).logits([0]).shape == (1, 320)
