"""8-bit keys and values: how they are chosen, and that all else works with them."""

import random

import numpy as np
import pytest
import torch

from kapitsa._base.home import home
from support.checkpoints import refusal
from support.llms import load, outcome, pin_threads
from support.tiny import GEMMA4, HYBRID, make_model, save_model

OPTIONS = {"max_tokens": 40, "temperature": 0.8, "seed": 3, "ignore_eos": True, "logprobs": 2}
IDS = random.Random(0).choices(range(2, 300), k=1000)


def kv_of(folder, **loading):
    return load(folder, **loading)._runtime.builder.kv


def mean_kl(first, second):
    p, q = (torch.log_softmax(torch.from_numpy(np.array(x)).double(), -1) for x in (first, second))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    """A large bias on the keys drowns the rest of them in 8 bits, as in some published models."""
    model = make_model("qwen2")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[7] = 1000
    return save_model(tmp_path_factory.mktemp("sensitive"), model)


def test_auto_takes_8_bits_only_for_quantised_weights_that_do_not_suffer(tiny, sensitive):
    assert [kv_of(tiny, quantize=name) for name in ("q8", "q4", "none")] == ["q8", "q8", "f16"]
    assert kv_of(sensitive, quantize="q8") == "f16"
    assert kv_of(sensitive, kv="q8") == "q8"
    assert kv_of(tiny, quantize="q8", kv="f16") == "f16"
    assert "kv must be" in refusal(tiny, kv="q4")


def test_the_measurement_is_repeatable_and_tells_the_loss_on_other_text(tiny, sensitive):
    for folder in (tiny, sensitive):
        losses = {load(folder, threads=n)._runtime.builder.kv_loss() for n in (1, 3)}
        actual = mean_kl(*(load(folder, kv=kv).logits(IDS[:384])[96:] for kv in ("f16", "q8")))
        assert len(losses) == 1
        assert actual / 3 < losses.pop() < actual * 3


def test_the_choice_is_remembered(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KAPITSA_HOME", str(tmp_path))
    assert kv_of(tiny, quantize="q8") == "q8"
    (note,) = (home() / "kv").iterdir()
    note.rename(note.with_suffix(".f16"))
    assert kv_of(tiny, quantize="q8", threads=2) == "f16"
    assert kv_of(tiny, quantize="q4") == "q8"


def test_it_takes_little_more_than_half_the_memory(tmp_path):
    folder = save_model(tmp_path, make_model(head_dim=64))
    runtimes = [load(folder, kv=kv)._runtime for kv in ("q8", "f16")]
    small, large = (runtime.model.kv_bytes(runtime.backend, 640) for runtime in runtimes)
    assert small <= 0.57 * large


@pytest.mark.parametrize("family", ["llama", HYBRID, GEMMA4, "gpt_oss"])
def test_trees_threads_and_both_caches_change_no_bit(tmp_path, family):
    folder = save_model(tmp_path / "model", make_model(family))
    expected = load(folder, kv="q8").generate(IDS, **OPTIONS)
    assert outcome(expected) != outcome(load(folder, kv="f16").generate(IDS, **OPTIONS))

    def reader(kv="q8"):
        return pin_threads(load(folder, [folder, "context"], kv=kv, threads=3, cache_dir=tmp_path))

    llm = reader()
    replies = [each.generate(IDS, rows=12, **OPTIONS) for each in (llm, llm)]
    replies.append(reader().generate(IDS, rows=30, **OPTIONS))
    assert [reply.stats.cached_tokens > 900 for reply in replies] == [False, True, True]
    assert all(outcome(reply) == outcome(expected) for reply in replies)
    assert all(reply.stats.accepted > 0 for reply in replies)
    assert reader("f16").generate(IDS, max_tokens=1).stats.cached_tokens == 0
