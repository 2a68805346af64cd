"""What is found out before any weights are fetched, and a hub that is busy or silent."""

from unittest.mock import Mock

import gguf
import huggingface_hub
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kapitsa import _core
from kapitsa._loading import remote
from kapitsa._models import pairs
from support.checkpoints import logits, refusal
from support.gguf_files import BLOCK_SIZES, Type, contents_of
from support.llms import load
from support.mock_hub import REPO
from support.tiny import QWEN4_MOE, make_model, save_model


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("ggufs"), make_model(**BLOCK_SIZES)
    for kind in ("F32", "Q4_0", "Q8_0"):
        contents_of(model, [kind]).write(folder / f"x-{kind}.gguf")
    contents = contents_of(model, ["Q4_0"])
    block = gguf.GGML_QUANT_SIZES[Type.TQ2_0][1]
    contents.tensors["blk.1.ffn_up.weight"] = np.zeros((32, block), np.uint8), Type.TQ2_0
    for name in ("x-UD-Q2_K_XL", "x-UD-Q3_K_XL"):
        contents.write(folder / f"{name}.gguf", split_max_tensors=12)
    return folder


def test_an_unknown_type_in_any_part_is_refused_with_the_files_that_load(hub, ggufs):
    hub.publish(ggufs)
    cause, others = refusal(f"{REPO}:Q2_K_XL").split("; these would load: ")
    assert "TQ2_0" in cause
    assert others == f"{REPO}:Q4_0, {REPO}:Q8_0, {REPO}:F32"
    assert hub.downloads == []


def test_a_gguf_model_that_is_too_large_is_refused_with_one_that_fits(hub, ggufs, monkeypatch):
    hub.publish(ggufs)
    monkeypatch.setattr(_core, "usable_memory", lambda _: (ggufs / "x-Q8_0.gguf").stat().st_size)
    message = refusal(f"{REPO}:F32")
    assert message.startswith(f"{REPO}:F32 is too large")
    assert message.endswith(f"these would load: {REPO}:Q4_0")
    assert hub.downloads == []
    load(f"{REPO}:Q4_0")


@pytest.mark.parametrize(
    ("architecture", "metadata", "cause"),
    [
        ("mamba", {}, "unknown GGUF architecture mamba"),
        ("llama", {"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ("llama", {"tokenizer.ggml.model": "t5", "tokenizer.ggml.tokens": ["a"]}, "t5"),
    ],
)
def test_metadata_is_refused_from_the_header(hub, tmp_path, architecture, metadata, cause):
    contents = contents_of(make_model())
    contents.architecture, contents.metadata = architecture, contents.metadata | metadata
    (tmp_path / "repository").mkdir()
    hub.publish(contents.write(tmp_path / "repository" / "x-F32.gguf").parent)
    assert cause in refusal(f"{REPO}:F32")
    assert hub.downloads == []


def test_safetensors_are_sized_at_the_precision_asked_for(hub, sharded, monkeypatch):
    hub.publish(sharded)
    monkeypatch.setattr(_core, "usable_memory", lambda _: 300_000)
    assert "too large" in refusal(REPO)
    assert not [name for name, _ in hub.downloads if name.endswith(".safetensors")]
    load(REPO, quantize="q4")


def test_an_ngram_table_in_safetensors_does_not_count(hub, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model", make_model(QWEN4_MOE, ngram_vocab_size_base=30_000))
    expected, weights = logits(folder), load(folder)._runtime.model.weight_bytes
    assert (folder / "model.safetensors").stat().st_size > 3 * weights
    hub.publish(folder)
    monkeypatch.setattr(_core, "usable_memory", lambda _: weights // 2)
    assert "too large" in refusal(REPO)
    assert not [name for name, _ in hub.downloads if name.endswith(".safetensors")]
    monkeypatch.setattr(_core, "usable_memory", lambda _: 2 * weights)
    assert_array_equal(logits(REPO), expected)


def test_an_ngram_table_in_gguf_does_not_count(hub, ggufs, tmp_path, monkeypatch):
    """Only the tensors' names tell that a model has one."""
    (folder := tmp_path / "repository").mkdir()
    for kind in ("F32", "Q8_0", "Q4_0"):
        contents = contents_of(make_model(**BLOCK_SIZES), [kind])
        for name, rows in (("blk.0.ple_key", 1), ("per_layer_token_embd", 50_000)):
            zeros = gguf.quantize(np.zeros((rows, 32), np.float32), Type[kind])
            contents.tensors[f"{name}.weight"] = zeros, Type[kind]
        contents.write(folder / f"x-{kind}.gguf")
    hub.publish(folder)
    monkeypatch.setattr(_core, "usable_memory", lambda _: (ggufs / "x-Q8_0.gguf").stat().st_size)
    assert refusal(f"{REPO}:F32").endswith(f"these would load: {REPO}:Q4_0")
    assert hub.downloads == []


def test_a_mirror_without_ranges_still_serves(hub, folder, expected):
    path = contents_of(make_model()).write(folder / "x-F32.gguf")
    hub.publish(folder)
    hub.ranges = False
    assert_array_equal(logits(REPO), expected)
    assert_array_equal(logits(f"{REPO}:F32"), logits(path))
    assert hub.peeks == ["model.safetensors", path.name]


def test_a_busy_hub_is_asked_again_but_not_for_ever(hub, ggufs, monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    hub.publish(ggufs)
    hub.failures = [503] * 9
    assert "503" in refusal(f"{REPO}:Q4_0")
    assert hub.requests == 4
    hub.failures = [429, 500, None, 429, None, 502]  # the listing, a file's size, and its header
    assert_array_equal(logits(f"{REPO}:Q4_0"), logits(ggufs / "x-Q4_0.gguf"))


def test_a_gated_gguf_file_is_called_gated(hub, ggufs):
    hub.publish(ggufs)
    hub.forbidden = {"x-Q4_0.gguf"}
    assert "is gated" in refusal(f"{REPO}:Q4_0")


def test_a_silent_hub_is_asked_once(hub, tiny, monkeypatch):
    hub.silent = "/"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    assert "the hub did not answer" in refusal(REPO)
    assert "the hub did not answer" in refusal(tiny, draft=REPO)
    assert hub.requests <= 2


@pytest.mark.parametrize(("status", "requests"), [(None, 1), (503, 4), (404, 3)])
def test_an_outage_costs_one_wait_for_all_drafters(hub, tiny, monkeypatch, status, requests):
    table = {"trained": [], "small": [pairs.Pair(f"someone/{name}") for name in "abc"]}
    monkeypatch.setattr(pairs, "all_pairs", lambda: table)
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    listings = Mock(wraps=huggingface_hub.HfApi().model_info)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", listings)
    if status is None:
        hub.silent = "/"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.failures = [status] * 24
    for loads in (1, 2):
        load(tiny, draft="auto")
        assert listings.call_count == loads * requests


def test_a_hub_that_falls_silent_after_its_listing_is_given_up(hub, folder, monkeypatch):
    hub.publish(folder)
    repository = remote.Repository(remote.HubName(REPO))
    hub.silent = "/"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with pytest.raises(Exception, match="timed out"):
        repository.download("config.json")
    assert hub.requests <= 2
