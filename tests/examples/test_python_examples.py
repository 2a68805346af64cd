"""The examples in C and C++ are built and run by tests/c_api."""

import re
import runpy
import sys

import pytest
import torch
import transformers

import kapitsa
from support.building import ROOT

PROMPT = "the tree of guesses, the tree of guesses, the"


@pytest.fixture
def example(monkeypatch, capsys):
    """Gives the text that it printed, and the numbers in its last line."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        text, _, last = capsys.readouterr().out.removesuffix("\n").rpartition("\n")
        return text, [int(number) for number in re.findall(r"\d+", last)]

    return run


def test_own_drafter_guesses_from_its_document(example, tiny, tmp_path, home):
    plain = kapitsa.load(tiny, draft="none").generate(PROMPT, max_tokens=48)
    (tmp_path / "document").write_text(PROMPT + plain.text, encoding="utf-8")
    text, (accepted, _) = example("own_drafter.py", tiny, tmp_path / "document", PROMPT)
    assert text == plain.text
    assert accepted > 0


def test_drive_transformers_gives_their_greedy_text(example, tiny):
    text, (count, _) = example("drive_transformers.py", tiny, PROMPT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    plain = model.generate(ids, max_new_tokens=48, do_sample=False, eos_token_id=None)
    assert (text, count) == (tokenizer.decode(plain[0, ids.shape[1] :]), 48)


@torch.inference_mode()
def test_drive_transformers_keeps_the_right_rows_of_a_branching_tree(tiny):
    """A random model seldom repeats itself, so here the guesses are planted."""
    code = runpy.run_path(str(ROOT / "examples" / "drive_transformers.py"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    text = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False)[0].tolist()
    cache, plain = (transformers.DynamicCache(config=model.config) for _ in range(2))
    model(input_ids=torch.tensor([text[:3]]), cache=cache)
    tree = kapitsa.Tree([text[3], 0, text[4], 0, text[5], text[6]], [-1, 0, 0, 2, 2, 4])
    assert kapitsa.kf_accept(tree, code["verify"](model, cache, tree)) == ([0, 2, 4, 5], text[7])
    code["compact"](cache, 3, [0, 2, 4, 5])
    model(input_ids=torch.tensor([text[:7]]), cache=plain)
    torch.testing.assert_close(cache.layers[-1].keys, plain.layers[-1].keys)
    assert code["draft"]([1, 2, 3, 1, 2, 4, 1], depth=2)[0] == kapitsa.Tree(
        [1, 2, 4, 3], [-1, 0, 1, 1]
    )
