"""Qwen4's streams, sparse attention and n-gram table, against transformers."""

import functools
import importlib
import os
import shutil
import struct

import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa import _core
from kapitsa._chat.reply.forms.qwen_xml import QwenXml
from kapitsa._cli.main import main
from kapitsa._loading import disk_table
from support.call_forms import FORMS
from support.checkpoints import edit_json, edit_tensors, read_tensors, refusal, refusal_of
from support.draft_scores import assert_drafts_as_reference
from support.drafters import Scripted
from support.llms import load, outcome
from support.qwen4 import MtpHead, save_mlx_layout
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
def test_its_logits(tmp_path, family, config):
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


def test_a_copied_table_counts_toward_no_limit(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model", make_model(QWEN4_MOE, ngram_vocab_size_base=30_000))
    out = tmp_path / "a.kap"
    assert main(["convert", str(folder), str(out), "--quantize", "none"]) == 0
    expected = load(out).logits(TEXT)
    monkeypatch.setattr(_core, "usable_memory", lambda _: out.stat().st_size // 2)
    assert_array_equal(load(out).logits(TEXT), expected)


@pytest.mark.parametrize("family", [QWEN4, QWEN4_MOE, QWEN4_EXP])
def test_its_template_gives_its_reply_format_and_its_sampling(tmp_path, family):
    folder = save_model(tmp_path, make_model(family))
    (folder / "chat_template.jinja").write_text(FORMS["xml"].template + "{# <think> #}")
    llm = load(folder)

    def tokens(**options):
        return llm.generate(TEXT[:9], seed=1, max_tokens=30, ignore_eos=True, **options).tokens

    assert tokens() == tokens(temperature=1, top_k=20, top_p=0.95) != tokens(temperature=0)
    assert isinstance(llm._runtime.tokenizer.reply_format.calls, QwenXml)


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
    edit_json(qwen4 / "config.json", indexer_kv_heads=2)
    assert "indexer_kv_heads" in refusal(qwen4)


@pytest.mark.parametrize("quantize", ["none", "q8"])
def test_the_cache_points_at_the_table_and_convert_copies_it(tmp_path, home, monkeypatch, quantize):
    monkeypatch.setattr(disk_table, "_ENTRY_BYTES", 99_999)
    model = make_model(QWEN4_MOE, ngram_vocab_size_base=9000)
    folder, out = save_model(tmp_path / "model", model, max_shard_size="2MB"), tmp_path / "a.kap"
    cached = load(folder, quantize=quantize).logits(TEXT)
    assert main(["convert", str(folder), str(out), "--quantize", quantize]) == 0
    shutil.rmtree(folder)
    assert_array_equal(load(out, quantize=quantize).logits(TEXT), cached)
    table = model.get_parameter(f"{TABLE}.ngram_embedding.weight")
    assert out.stat().st_size - next(home.rglob("*.kap")).stat().st_size > 0.99 * table.nbytes


def overwrite_table(path):
    """In place, and with the file's size and modification time as they were."""
    before = path.stat()
    tensors = read_tensors(path)
    edit_tensors(path.parent, {n: -t for n, t in tensors.items() if ".shard_" in n})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite_table, lambda path: path.rename(f"{path}.moved")])
def test_a_table_that_has_changed_is_never_read(qwen4, home, change):
    llm = load(qwen4)
    change(qwen4 / "model.safetensors")
    assert "moved or changed" in refusal_of(llm.generate, TEXT, max_tokens=1)
    assert "moved or changed" in refusal(next(home.rglob("*.kap")))


def test_a_link_to_what_is_no_plain_file_is_not_opened(qwen4, tmp_path, monkeypatch):
    """Opening a pipe would wait for ever. The link has the stamp that all such things have."""

    def link(place):
        numbers = struct.pack("<5qQ", place.row_bytes, place.offset, -1, 0, 0, 0)
        return disk_table._text(str(tmp_path)) + numbers

    monkeypatch.setattr(disk_table, "_in_checkpoint", link)
    assert "moved or changed" in refusal(qwen4)


def test_a_link_that_no_longer_leads_to_the_table_is_mended(qwen4, tmp_path, home):
    """As when the hub's cache is moved: the files are the same, and so is the model's name."""
    before = load(qwen4).logits(TEXT)
    [cached] = home.rglob("*.kap")
    stale, moved = cached.rename(tmp_path / "stale"), qwen4.rename(tmp_path / "moved")
    load(moved)
    stale.replace(next(home.rglob("*.kap")))
    assert_array_equal(load(moved).logits(TEXT), before)


@pytest.mark.parametrize(
    ("by_head", "bits", "dtype"),
    [
        (False, 0, torch.float32),
        (False, 4, torch.bfloat16),
        (True, 3, torch.float16),
        (True, 8, torch.float32),
    ],
)
def test_mlx_layouts(tmp_path, by_head, bits, dtype):
    model = make_model(QWEN4_MOE, ple_layer_ids=[1, 3], ple_embed_dim=256)
    folder = save_mlx_layout(tmp_path, model, by_head, bits, dtype)
    assert_implied(load(folder).logits(TEXT), model, ids=TEXT)


def test_its_mtp_head(tmp_path):
    model = make_model(QWEN4_MOE)
    head = MtpHead(model)
    folder = head.add_to(save_model(tmp_path / "model", model))
    assert_drafts_as_reference(folder, "mtp", head, model)
