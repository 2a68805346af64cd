"""make mac-report, with the CPU standing in for Metal and mlx-lm's own build for this machine."""

import re
import sys

import mlx_lm
import pytest

from kapitsa import _core
from support.building import ROOT, attempt
from support.checkpoints import edit_json
from support.tiny import make_model, save_model

SMALL = ["--prompt-tokens", 40, "--tokens", 4, "--repeats", 2, "--megabytes", 2]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    model = make_model("qwen3", max_position_embeddings=4096, **sizes)
    original = save_model(folder / "original", model)
    edit_json(original / "config.json", rope_theta=model.config.rope_parameters["rope_theta"])
    mlx_lm.convert(str(original), str(folder / "mlx"), quantize=True)
    return folder / "mlx"


def report(weights, path, device):
    flags = ["--model", weights, "--device", device, "--output", path, *SMALL]
    status = attempt(sys.executable, ROOT / "tests/mac/report.py", *flags).returncode
    return status, path.read_text()


def test_every_part_gives_figures(weights, tmp_path):
    status, text = report(weights, tmp_path / "report.md", "cpu")
    assert status == 0, text
    assert "same      random trees" in text
    assert "Speed-up: " in text
    for name in ("Prompt, tokens/s", "Plain decoding, tokens/s", "32-row pass, ms"):
        assert re.search(rf"\| {name} \| [\d.]+ \| [\d.]+ \|", text)
    assert re.search(r"\| experts, .* \| 8 \| [\d.]+ \| [\d.]+ \|", text)


@pytest.mark.skipif(_core.metal_present(), reason="it needs a machine without Metal")
def test_a_part_that_fails_is_reported_and_the_others_run(weights, tmp_path):
    status, text = report(weights, tmp_path / "report.md", "metal")
    assert status == 1
    assert "## Self-test: FAILED" in text
    assert "device 'metal' is not available" in text
    assert "| A prompt of 40 tokens | mlx-lm |" in text
