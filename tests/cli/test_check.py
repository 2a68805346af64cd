import re

import numpy as np
from scipy.special import softmax
from scipy.stats import entropy

from kapitsa import _core
from kapitsa._cli.check.differences import compare_logits, compare_tokens
from support.checkpoints import edit_json
from support.llms import load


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


def measured(result):
    assert result.status == 0
    kl, tokens, same = re.search(r"KL (\S+) over (\d+) tokens, and (\S+)% of", result.out).groups()
    return float(kl), int(tokens), float(same)


def test_it_measures_what_quantising_costs_and_keeps_no_original(
    kapitsa_command, tiny, tmp_path, home
):
    text = "the tree of guesses is checked in one pass " * 12
    (tmp_path / "text").write_text(text)
    result = kapitsa_command("check", tiny, "--quantize", "q4", "--file", tmp_path / "text")
    assert [path.name.split("-")[-2] for path in home.rglob("*.kap")] == ["q4"]

    ids = load(tiny).tokenize(text.strip())
    exact, ours = (load(tiny, quantize=each).logits(ids)[1:] for each in ("none", "q4"))
    kl = entropy(softmax(exact, -1), softmax(ours, -1), axis=-1).mean()
    same = 100 * np.mean(exact.argmax(-1) == ours.argmax(-1))
    assert measured(result) == (float(f"{kl:.2g}"), len(ids) - 1, round(same, 1))
    assert result.out.splitlines()[-1].startswith(
        "Verdict: speculation changes nothing here, and q4"
    )


def test_on_the_built_in_text_more_bits_cost_less(kapitsa_command, tiny):
    q4, q8 = (kapitsa_command("check", tiny, "--quantize", each) for each in ("q4", "q8"))
    assert 0 < measured(q8)[0] < measured(q4)[0] / 10
    assert q8.out.endswith("q8 is as good as the original weights.\n")


def test_without_the_original_it_says_that_the_cost_is_not_known(kapitsa_command, tiny, tmp_path):
    kapitsa_command("convert", tiny, tmp_path / "a.kap", "--quantize", "q4")
    result = kapitsa_command("check", tmp_path / "a.kap", "--quantize", "q4")
    assert "original weights are not at hand" in result.out
    assert result.out.endswith("what q4 costs is not known.\n")
    kapitsa_command("check", tiny, "--file", __file__).assert_fails_with("needs --quantize")
