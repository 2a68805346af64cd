"""Qwen4's streams, sparse attention and n-gram table, against transformers."""

import functools
import importlib

import pytest
import torch

from kapitsa._models import ngram_table
from support.checkpoints import edit_json, edit_tensors, read_tensors, refusal
from support.drafters import Scripted
from support.llms import load, outcome
from support.reference import IDS, assert_implied
from support.tiny import QWEN4, QWEN4_EXP, QWEN4_MOE, make_model, save_model

TEXT = [12 if at in (0, 40, 41, 70) else token for at, token in enumerate(IDS)]  # end tokens
TABLE = "model.layers.2.ple.ple_embedding"


@pytest.fixture(autouse=True)
def ties_go_to_the_earlier_group(monkeypatch):
    """transformers leaves their order open, unless it is asked."""
    for family in ("qwen4", "qwen4_moe", "qwen4_exp"):
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        stable = functools.partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", stable)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (QWEN4, {}),
        (QWEN4, {"indexer_n_heads": 1, "indexer_budget": 72, "output_gate_type": None}),  # ties
        (QWEN4_MOE, {"indexer_compress_ratio": 3, "indexer_budget": 9, "hc_count": 3}),
        (QWEN4_EXP, {"ple_layer_ids": [1, 3], "ngram_size": 5, "norm_topk_prob": False}),
    ],
)
def test_its_logits(tmp_path, monkeypatch, family, config):
    monkeypatch.setattr(ngram_table, "_PIECE_ROWS", 700)
    model = make_model(family, **config)
    assert_implied(load(save_model(tmp_path, model)).logits(TEXT), model, ids=TEXT)


@pytest.fixture
def qwen4(tmp_path):
    return save_model(tmp_path / "qwen4", make_model(QWEN4_MOE))


@pytest.mark.parametrize("kv", ["f16", "q8"])
def test_trees_give_the_plain_reply_across_the_budget(qwen4, kv):
    drafter = Scripted()
    llm, prompt = load(qwen4, drafter, kv=kv, threads=2), TEXT[:14]
    options = {"max_tokens": 70, "ignore_eos": True, "logprobs": 1}
    plain = llm.generate(prompt, speculate=False, **options)
    drafter.follow(prompt + plain.tokens, decoys=1)
    reply = llm.generate(prompt, rows=19, **options)
    assert outcome(reply) == outcome(plain)
    assert reply.stats.accepted > 35


def test_the_table_takes_no_memory(tmp_path, qwen4):
    large = save_model(tmp_path / "large", make_model(QWEN4_MOE, ngram_vocab_size_base=9000))
    assert len({load(folder)._runtime.model.weight_bytes for folder in (qwen4, large)}) == 1


def test_a_table_in_fp8_has_one_scale(tmp_path):
    model = make_model(QWEN4_MOE)
    table = model.get_parameter(f"{TABLE}.ngram_embedding.weight").data
    table.copy_((4 * table).to(torch.float8_e4m3fn).float() / 4)
    tensors = read_tensors(save_model(tmp_path, model) / "model.safetensors")
    shards = {n: (4 * t).to(torch.float8_e4m3fn) for n, t in tensors.items() if ".shard_" in n}
    assert len(shards) == 4
    edit_tensors(tmp_path, shards | {f"{TABLE}.ngram_embedding.weight_scale": torch.tensor([0.25])})
    assert_implied(load(tmp_path).logits(TEXT), model, ids=TEXT)


def test_a_hash_that_leads_outside_the_table_is_refused(qwen4):
    edit_tensors(qwen4, {f"{TABLE}.ngram_heads_offsets": torch.tensor([0, 0, 0, 2000])})
    assert "head 3" in refusal(qwen4)


def test_what_is_not_supported_is_named(qwen4):
    assert "has no MTP head" in refusal(qwen4, draft="mtp")
    tensors = read_tensors(qwen4 / "model.safetensors")
    edit_tensors(
        qwen4, {n: t.transpose(1, 2).contiguous() for n, t in tensors.items() if "conv1d" in n}
    )
    assert "from MLX" in refusal(qwen4)
    edit_json(qwen4 / "config.json", indexer_kv_heads=2)
    assert "indexer_kv_heads" in refusal(qwen4)
