import re

import numpy as np

from kapitsa import _core
from kapitsa._cli.check.differences import compare_logits, compare_tokens
from support.checkpoints import edit_json


def logits(*rows):
    return np.array(rows, np.float32)


def test_a_sound_build_passes_on_every_backend(kapitsa_command, tiny):
    result = kapitsa_command("check", tiny, "--draft", tiny, "--max-tokens", 70)
    assert result.status == 0
    assert "same      random trees of 2 to 64 rows: 70 rows" in result.out
    assert result.out.count("same      speculation") == 3
    assert re.search(r"same +the prefix cache, [1-9]\d+ tokens reused", result.out)
    assert all(f"cpu-{isa}-" in result.out for isa in _core.cpu_isas())


def test_it_passes_whatever_the_models_defaults_are(kapitsa_command, folder):
    penalties = {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 2}
    sampling = {"do_sample": True, "temperature": 2, "top_k": 9, "top_p": 0.5, "min_p": 0.1}
    edit_json(folder / "generation_config.json", **penalties, **sampling)
    assert kapitsa_command("check", folder, "--max-tokens", 70).status == 0


def test_a_byte_order_mark_is_not_part_of_the_prompt(kapitsa_command, tiny):
    marked, clean = (
        re.search(r"\d+ tokens reused", kapitsa_command("check", tiny, text).out)[0]
        for text in ("\ufeff" + "the tree " * 40, "the tree " * 40)
    )
    assert marked == clean


def test_one_wrong_bit_in_a_tree_is_a_fault(kapitsa_command, tiny, monkeypatch):
    branch = _core.Scorer.branch
    monkeypatch.setattr(
        _core.Scorer, "branch", lambda *args: np.nextafter(branch(*args), np.float32(np.inf))
    )
    result = kapitsa_command("check", tiny)
    result.assert_fails_with("1 of the checks")
    assert "FAULT     random trees of 2 to 64 rows: logits first differ at token 0" in result.out


def test_between_backends_a_near_tie_is_told_from_a_fault():
    plain = logits([5, 0, 0], [2, 2.001, 0])
    tipped = logits([5, 0, 0], [2.001, 2, 0])
    finding = compare_logits(plain, tipped, exact=False)
    assert finding.verdict == "near-tie"
    assert "token 1 would be 0, not 1 (top-two margin 0.001" in finding.detail

    assert compare_logits(plain, tipped, exact=True).verdict == "FAULT"
    assert compare_logits(plain, plain + np.float32(1e-4), exact=False).verdict == "close"
    assert compare_logits(plain, logits([0, 5, 0], [2, 2.001, 0]), False).verdict == "FAULT"
    assert compare_logits(plain, logits([np.nan, 0, 0], [2, 2.001, 0]), False).verdict == "FAULT"


def test_the_first_changed_token_is_reported_with_its_margin():
    finding = compare_tokens([0, 1], [0, 2], logits([5, 0, 0], [0, 3, 2.5]))
    assert (finding.verdict, finding.detail) == ("FAULT", "token 1 is 2, not 1; top-two margin 0.5")
