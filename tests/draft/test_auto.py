"""What draft="auto" picks for a target."""

import shutil
import subprocess
import sys

import pytest

from kapitsa.formats import hub
from kapitsa.models import pairs
from kapitsa.models.layout import Spec
from support.checkpoints import IDS, load
from support.mock_hub import REPO, MockHub
from support.tiny import HYBRID, VOCABULARY
from support.trained import save_drafter

QWEN3, QWEN35 = 151936, 248320
ROW = ("tiny-1b", 64, VOCABULARY, REPO)
PROGRAM = f"""
import sys, kapitsa
from kapitsa.models import pairs
pairs._TRAINED = [{ROW}]
llm = kapitsa.load(sys.argv[1], threads=1)
reply = llm.generate({IDS * 2}, rows=16, max_tokens=8, ignore_eos=True, trace=True)
print(*sorted({{name for item in reply.rounds for names in item.proposers for name in names}}))
"""


@pytest.mark.parametrize(
    ("name", "hidden", "vocabulary", "drafter"),
    [
        ("Qwen/Qwen3.5-4B", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("mlx-community/Qwen3.5-4B-MLX-4bit", 2560, QWEN35, "z-lab/Qwen3.5-4B-DFlash"),
        ("unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 4096, QWEN35, "z-lab/Qwen3.5-9B-DFlash"),
        ("./Qwen_Qwen3.8-27B-Q6_K.gguf", 5120, QWEN35, "z-lab/Qwen3.8-27B-DFlash2"),
        ("Qwen/Qwen3.6-27B", 5120, QWEN35, "z-lab/Qwen3.6-27B-DFlash"),
        ("./qwen3-4b-trials/Qwen3-8B", 4096, QWEN3, "z-lab/Qwen3-8B-DFlash-b16"),
        ("./qwen3-4b-trials/Qwen3-0.6B", 1024, QWEN3, None),
        ("Qwen/Qwen3-4B-Instruct-2507", 2560, QWEN3, None),
        ("Qwen/Qwen3.5-4B-Base", 2560, QWEN35, None),
        ("Qwen/Qwen3-4B", 2560, 32000, None),
    ],
)
def test_the_table(name, hidden, vocabulary, drafter):
    spec = Spec(2, hidden, 4, 2, 32, 32, vocabulary, context=64, feed_forward=64)
    assert pairs.known_drafter(name, spec, chat=True) == drafter


def test_a_known_drafter_is_fetched_once_and_joins_the_context_drafter(targets, tmp_path):
    target = shutil.copytree(targets(HYBRID)[0], tmp_path / "Tiny-1B")
    server = MockHub()
    server.publish(save_drafter(tmp_path / "drafter", target))
    environment = server.environment(tmp_path / "hf")

    def proposers():
        command = [sys.executable, "-c", PROGRAM, target]
        return subprocess.check_output(command, env=environment, text=True).split()

    try:
        assert proposers() == ["context", REPO]
        requests = server.requests
        assert proposers() == ["context", REPO]
        assert server.requests == requests
    finally:
        server.stop()


def drafters_of(target):
    return list(load(target, draft="auto").generate(IDS, max_tokens=2).stats.first_choices)


def test_without_a_known_drafter_it_takes_the_mtp_head_if_there_is_one(targets):
    assert drafters_of(targets(HYBRID)[0]) == ["context", "mtp"]
    assert drafters_of(targets()[0]) == ["context"]


def test_the_mtp_head_stands_in_for_a_drafter_that_fails(targets, tmp_path, monkeypatch, caplog):
    target = shutil.copytree(targets(HYBRID)[0], tmp_path / "Tiny-1B")
    misfit = save_drafter(tmp_path / "drafter", target, hidden_size=96)
    monkeypatch.setattr(pairs, "_TRAINED", [ROW])
    monkeypatch.setattr(hub, "fetch", lambda repo: misfit)
    assert drafters_of(target) == ["context", "mtp"]
    assert f"and the MTP head, because {REPO} cannot draft" in caplog.text
