"""A native file is a whole model."""

import json
import re
import shutil
import zlib
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from kapitsa import _core
from kapitsa._cli.main import main
from support.checkpoints import IDS, flip_byte, logits, refusal
from support.llms import load

SAMPLES = Path(__file__).parents[1] / "samples"
CHAT = [{"role": "user", "content": "the tree"}]


@pytest.fixture
def native(folder, home, tmp_path):
    load(folder, quantize="q4")
    shutil.rmtree(folder)
    return next(home.rglob("*.kap")).rename(tmp_path / "модель.kap")


@pytest.mark.parametrize("quantize", ["auto", "q4"])
def test_it_loads_without_its_checkpoint(native, tiny, quantize):
    ours, original = load(native, quantize=quantize), load(tiny, quantize="q4")
    assert_array_equal(ours.logits(IDS), original.logits(IDS))
    assert ours.generate(CHAT, max_tokens=8).text == original.generate(CHAT, max_tokens=8).text


def test_it_cannot_change_precision(native):
    assert "quantize='q4' and cannot become 'q8'" in refusal(native, quantize="q8")


@pytest.mark.parametrize("quantize", ["none", "q8"])
def test_it_drafts_as_it_is_for_a_target_of_any_precision(native, tiny, quantize):
    llm = load(tiny, draft=native, quantize=quantize)
    assert llm.generate(IDS, max_tokens=24, rows=8, ignore_eos=True).stats.accepted > 0


@pytest.mark.parametrize("kept", [0, 7, 1000, -1])
def test_a_truncated_one_is_refused(native, kept):
    native.write_bytes(native.read_bytes()[:kept])
    assert native.name in refusal(native, quantize="auto")


def test_a_flipped_bit_in_any_part_is_refused(native):
    whole, before = native.read_bytes(), logits(native, quantize="auto")
    used = [at for at, byte in enumerate(whole) if byte]
    for at in used[:12] + used[:: len(used) // 100] + used[-12:]:
        flip_byte(native, at)
        assert native.name in refusal(native, quantize="auto"), at
        flip_byte(native, at)
    assert_array_equal(logits(native, quantize="auto"), before)


def test_the_samples_of_version_1_still_open_and_say_the_same():
    expected = json.loads((SAMPLES / "version-1.json").read_text("utf-8"))
    llm = load(SAMPLES / "version-1.kap", draft=SAMPLES / "version-1-drafter.kap", quantize="auto")
    assert llm.tokenize(expected["messages"]) == expected["prompt"]
    reply = llm.generate(expected["messages"], rows=4)
    assert (reply.tokens, reply.text) == (expected["tokens"], expected["text"])
    assert (reply.finish_reason, reply.stats.drafted > 0) == ("stop", True)


def test_the_sample_of_version_2_still_opens_and_says_the_same():
    """It has rotations, and matrices of 4 and of 6 bits in groups of 64."""
    expected = json.loads((SAMPLES / "version-2.json").read_text("utf-8"))
    llm = load(SAMPLES / "version-2.kap", quantize="q4", kv="f16")
    assert llm.tokenize(expected["messages"]) == expected["prompt"]
    reply = llm.generate(expected["messages"], max_tokens=6, temperature=0)
    assert (reply.tokens, reply.text) == (expected["tokens"], expected["text"])


def test_a_newer_version_is_refused_with_both_versions_and_what_to_do(tmp_path):
    data = bytearray((SAMPLES / "version-1.kap").read_bytes())
    data[8] = 200
    (tmp_path / "new.kap").write_bytes(data[:100])  # nothing past the header may be trusted
    message = refusal(tmp_path / "new.kap", quantize="auto")
    assert re.search(r"has format version 200, .* up to version \d+: upgrade Kapitsa", message)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer", lambda data: b"not zlib"),
        ("tokenizer", lambda data: zlib.compress(b"{}")),
        ("tokenizer", lambda data: zlib.compress(zlib.decompress(data) + b" " * 20_000_000)),
        ("settings", lambda data: b"[" * 100_000),
        ("settings", lambda data: json.dumps(json.loads(data) | {"end_tokens": "1"}).encode()),
        ("settings", lambda data: json.dumps(json.loads(data) | {"defaults": []}).encode()),
    ],
)
def test_nonsense_under_a_right_checksum_is_refused(tiny, tmp_path, monkeypatch, name, change):
    add_bytes = _core.NativeWriter.add_bytes

    def changed(writer, entry, data):
        add_bytes(writer, entry, change(data) if entry == name else data)

    monkeypatch.setattr(_core.NativeWriter, "add_bytes", changed)
    assert main(["convert", str(tiny), str(tmp_path / "model.kap")]) == 0
    assert "is damaged" in refusal(tmp_path / "model.kap", quantize="auto")
