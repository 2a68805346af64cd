"""A native file is a whole model."""

import shutil

import pytest
from numpy.testing import assert_array_equal

from support.checkpoints import IDS, flip_byte, load, logits, refusal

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
