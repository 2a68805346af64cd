"""A model that is too large is refused before loading, and one that fits loads within its size."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kapitsa
from kapitsa import _core
from support.checkpoints import refusal
from support.gguf_files import Type, contents_of
from support.llms import load
from support.tiny import make_model

PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
PEAK = """
import re, sys, kapitsa
from kapitsa import _core
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
_core.usable_cores = lambda root: 1
before = peak()
kapitsa.load(sys.argv[1], draft="none", threads=1).logits([1])
print(peak() - before)
"""


def sizes_in(message):
    return [float(number) * 1e3 for number in re.findall(r"([\d.]+) kB", message)]


def test_a_model_that_is_too_large_is_refused_with_both_sizes(tiny, home, monkeypatch):
    model = make_model()
    constants = model.model.rotary_emb.inv_freq.numel() + 1  # and the norms' epsilon
    weights = 4 * (sum(parameter.numel() for parameter in model.parameters()) + constants)
    monkeypatch.setattr(_core, "usable_memory", lambda root: 400_000)
    half_a_digit = 5  # of the message's two decimals
    assert sizes_in(refusal(tiny)) == pytest.approx([weights, 400_000], abs=half_a_digit)
    assert not list(home.rglob("*.kap*"))


def test_the_size_is_that_after_quantising(tiny, home, monkeypatch):
    load(tiny)
    load(tiny, quantize="q4")
    native = {path.name.split("-")[-2]: path for path in home.rglob("*.kap")}
    monkeypatch.setattr(_core, "usable_memory", lambda root: 300_000)
    for model in (tiny, native["none"]):  # the first is in the cache by now
        assert "too large" in refusal(model)
    for path in native.values():
        path.unlink()
    load(tiny, quantize="q4")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, PHYSICAL),
        ("0::/", {"memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "5000", "memory.high": "4000"}, 4000),
        ("0::/a/b", {"a/memory.max": "6000", "a/b/memory.max": "7000", "c/memory.max": "1"}, 6000),
        (
            "5:cpu:/c\n4:memory:/a",
            {"memory/a/memory.limit_in_bytes": "8000", "c/memory.max": "1"},
            8000,
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, PHYSICAL),
    ],
)
def test_the_limit_is_the_tightest_that_applies(tmp_path, groups, files, expected):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _core.usable_memory(str(tmp_path)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_first_load_holds_the_weights_once(tmp_path, home):
    """Nearly all of this model is one tensor, so a second copy of any kind would show."""
    contents = contents_of(make_model(tie_word_embeddings=True, hidden_size=1024))
    table = np.zeros((150_000, 1024 // 32 * 18), np.uint8)
    contents.tensors["token_embd.weight"] = table, Type.Q4_0
    path = contents.write(tmp_path / "model.gguf")
    environment = os.environ | {"PYTHONPATH": str(Path(kapitsa.__file__).parents[1])}
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK, path], env=environment))
    assert table.nbytes < growth < 1.5 * path.stat().st_size
