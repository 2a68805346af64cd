"""What draft="auto" picks for a target."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from kapitsa import KapitsaError, _core
from kapitsa._loading import convert, hub
from kapitsa._models import pairs
from kapitsa._models.pairs import Pair
from support.checkpoints import IDS, refusal
from support.llms import load
from support.mock_hub import REPO, MockHub
from support.tiny import HYBRID, MOE, VOCABULARY, make_model, make_tokenizer, save_model
from support.trained import save_drafter

OPTIONS = {"max_tokens": 48, "ignore_eos": True}
SIZES = {"hidden": 64, "vocabulary": VOCABULARY}
PAIR = Pair(REPO, "tiny-1b", SIZES)
PROGRAM = f"""
import sys, kapitsa
from kapitsa._models.pairs import Pair, all_pairs
all_pairs()["trained"].append({PAIR})
llm = kapitsa.load(sys.argv[1], threads=1)
reply = llm.generate({IDS * 2}, rows=16, max_tokens=8, ignore_eos=True, trace=True)
print(*sorted({{name for item in reply.rounds for names in item.proposers for name in names}}))
"""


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


def pair_with(monkeypatch, name, drafter, small=(), **fields):
    table = {"trained": [Pair(drafter, name, SIZES, **fields)], "small": small}
    monkeypatch.setattr(pairs, "all_pairs", lambda: table)


def drafters_of(target, **options):
    return list(load(target, "auto", **options).generate(IDS, max_tokens=2).stats.first_choices)


def test_without_a_known_drafter_it_takes_the_mtp_head_if_there_is_one(targets):
    assert drafters_of(targets(HYBRID)[0]) == ["context", "mtp"]
    assert drafters_of(targets()[0]) == ["context"]


def test_the_mtp_head_stands_in_for_a_drafter_that_fails(targets, tmp_path, monkeypatch, caplog):
    target = shutil.copytree(targets(HYBRID)[0], tmp_path / "Tiny-1B")
    misfit = save_drafter(tmp_path / "drafter", target, hidden_size=96)
    pair_with(monkeypatch, "tiny-1b", REPO)
    monkeypatch.setattr(hub, "fetch", lambda *_: misfit)
    assert drafters_of(target) == ["context", "mtp"]
    assert f"leaving out a drafter, because {REPO} cannot draft" in caplog.text


def test_auto_drafts_with_the_known_partner(tiny, monkeypatch):
    alone = load(tiny, draft="auto").generate(IDS, rows=8, **OPTIONS)
    pair_with(monkeypatch, tiny.name, str(tiny))
    paired = load(tiny, draft="auto").generate(IDS, rows=8, **OPTIONS)
    assert paired.tokens == alone.tokens
    assert paired.stats.accepted > alone.stats.accepted


def test_a_partner_that_cannot_be_fetched_gets_only_a_notice(tiny, monkeypatch, caplog):
    def unreachable(repo, *_):
        raise KapitsaError(f"{repo} cannot be downloaded")

    monkeypatch.setattr(hub, "fetch", unreachable)
    pair_with(monkeypatch, tiny.name, "someone/chat")
    assert load(tiny, draft="auto").generate(IDS * 2, rows=8, **OPTIONS).stats.drafted > 0
    assert "someone/chat cannot be downloaded" in caplog.text
    assert "someone/chat cannot draft" in refusal(tiny, draft="someone/chat")


@pytest.mark.parametrize(
    ("name", "thinks", "expected"),
    [
        ("Tiny-1B", True, ["trained"]),
        ("Tiny-1B", False, ["trained", "small"]),
        ("R1-Tiny-1B", True, ["small"]),
    ],
)
def test_a_small_model_serves_where_no_trained_drafter_does(
    targets, tmp_path, monkeypatch, name, thinks, expected
):
    target = shutil.copytree(targets()[0], tmp_path / name)
    trained = save_drafter(tmp_path / "trained", target)
    small = save_model(tmp_path / "small", tokenizer=make_tokenizer(size=300))
    dear = Pair("never/fetched", least_mb=1)
    choices = [dear, Pair(str(tmp_path / "missing")), Pair(str(small)), Pair(str(target))]
    pair_with(monkeypatch, "tiny-1b", str(trained), choices, thinks=thinks)
    assert drafters_of(target) == ["context", *(str(tmp_path / each) for each in expected)]


def test_a_fine_tune_keeps_its_own_mtp_head(targets, tmp_path, monkeypatch):
    target = shutil.copytree(targets(HYBRID)[0], tmp_path / "Tiny-1B-Tuned")
    drafter = str(save_drafter(tmp_path / "drafter", target))
    pair_with(monkeypatch, "tiny-1b", drafter, [Pair(str(target))])
    assert drafters_of(target) == ["context", "mtp"]


def test_a_model_is_known_from_within_its_folder_and_not_with_an_adapter(
    tiny, tmp_path, monkeypatch
):
    target = shutil.copytree(tiny, tmp_path / "Tiny-1B")
    pair_with(monkeypatch, "tiny-1b", str(tiny))
    monkeypatch.chdir(target)
    assert drafters_of(".") == ["context", str(tiny)]

    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.embed_tokens.lora_embedding"
    factors = {f"{module}_A": np.ones((2, VOCABULARY)), f"{module}_B": np.ones((64, 2))}
    factors = {name: values.astype(np.float32) for name, values in factors.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    assert drafters_of(target, adapter=adapter) == ["context"]


def test_a_pass_is_priced_by_the_weights_that_one_token_reads(tmp_path):
    model = make_model(MOE)
    sizes = {name: 4 * weight.numel() for name, weight in model.named_parameters()}
    idle = sum(size for name, size in sizes.items() if ".experts." in name) * 4 // 6
    expected = sum(sizes.values()) - idle - sizes["model.embed_tokens.weight"]
    builder = load(save_model(tmp_path, model))._runtime.builder
    assert builder.bytes_per_token == pytest.approx(expected, abs=100)  # for the constants


def test_a_drafter_that_does_not_fit_is_converted_once(tiny, tmp_path, monkeypatch):
    misfit = save_drafter(tmp_path / "drafter", tiny, hidden_size=96)
    first = refusal(tiny, draft=misfit)
    monkeypatch.setattr(convert, "convert", lambda *_: pytest.fail("converted again"))
    assert refusal(tiny, draft=misfit) == first
    assert "hidden size of 96" in first


def test_a_drafter_with_no_room_beside_its_target_is_converted_once(tiny, tmp_path, monkeypatch):
    draft = shutil.copytree(tiny, tmp_path / "draft")
    size = (tiny / "model.safetensors").stat().st_size
    monkeypatch.setattr(_core, "usable_memory", lambda _: size * 3 // 2)
    first = refusal(tiny, draft=draft)
    monkeypatch.setattr(convert, "convert", lambda *_: pytest.fail("converted again"))
    assert refusal(tiny, draft=draft) == first
    assert "with the model that it drafts for, is too large" in first


def test_a_pickle_on_the_hub_is_not_fetched_and_the_error_says_how(tiny, tmp_path):
    draft = shutil.copytree(tiny, tmp_path / "draft")
    (draft / "model.safetensors").rename(draft / "pytorch_model.bin")
    server = MockHub()
    server.publish(draft)
    command = [sys.executable, "-m", "kapitsa", "run", tiny, "Hello", "--draft", REPO]
    try:
        environment = server.environment(tmp_path / "hf")
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
    finally:
        server.stop()
    assert f"`hf download {REPO} --local-dir FOLDER`" in result.stderr
    assert "weights_only=True" in result.stderr
    assert [name for name, _ in server.downloads] == ["config.json"]


def test_the_size_of_a_large_download_is_said_first(tiny, tmp_path):
    program = f"""
from kapitsa._loading import hub
hub._ANNOUNCED_BYTES = 10**5
hub.fetch("{REPO}")
hub.fetch("{REPO}")
"""
    server = MockHub()
    server.publish(tiny)
    try:
        command, environment = [sys.executable, "-c", program], server.environment(tmp_path)
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        )
    finally:
        server.stop()
    assert result.stderr.count(f"downloading 0.0 GB from {REPO}") == 1
