"""However the same weights were saved, they give the same logits, bit for bit."""

import shutil

import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa._formats import tensors as tensor_files
from support.checkpoints import (
    EMBEDDING,
    HEAD,
    INDEX,
    edit_json,
    edit_tensors,
    logits,
    read_tensors,
    write_tensors,
)
from support.llms import load
from support.text_files import SAVED
from support.tiny import make_model, save_model

STRAYS = [
    "._model.safetensors",
    "._model-00001-of-00009.safetensors",
    "._config.json",
    "adapter_model.safetensors",
    "consolidated.safetensors",
    "model-00001-of-00009.safetensors",
    "pytorch_model.bin",
    "model.gguf",
]


@pytest.mark.parametrize("index", [True, False])
def test_shards_load_with_or_without_their_index(sharded, expected, index):
    assert len(list(sharded.glob("*.safetensors"))) > 1
    if not index:
        (sharded / INDEX).unlink()
    assert_array_equal(logits(sharded), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quantize", ["none", "q8", "q4"])
def test_16_bit_weights_equal_the_same_values_in_f32(tmp_path, dtype, quantize):
    narrow = save_model(tmp_path / "narrow", dtype=dtype, tokenizer=False)
    wide = save_model(tmp_path / "wide", make_model().to(dtype), tokenizer=False)
    assert_array_equal(logits(narrow, quantize=quantize), logits(wide, quantize=quantize))


def test_tensors_read_in_many_slices_are_whole(folder, expected, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SLICE_VALUES", 7 * 64)
    assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize("dropped", [{HEAD: None}, {EMBEDDING: None}, {}], ids=str)
def test_a_tied_pair_is_found_under_either_name_or_both(folder, dropped):
    edit_tensors(folder, {HEAD: read_tensors(folder / "model.safetensors")[EMBEDDING]})
    untied = logits(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, dropped)
    assert_array_equal(logits(folder), untied)


def test_a_head_of_its_own_is_used_though_the_config_says_tied(folder, expected):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize("layout", ["folder", "sharded"])
def test_stray_files_are_ignored(request, layout, expected):
    folder = request.getfixturevalue(layout)
    for name in STRAYS:
        (folder / name).write_bytes(b"\0\5\26\7 not a model")
    assert_array_equal(logits(folder), expected)


def test_an_index_left_from_earlier_shards_is_ignored(folder, sharded, expected):
    shutil.copy(sharded / INDEX, folder)
    assert_array_equal(logits(folder), expected)


def test_the_index_decides_between_two_copies_of_a_tensor(sharded, expected):
    shards = {path: read_tensors(path) for path in sharded.glob("*.safetensors")}
    for path, tensors in shards.items():
        write_tensors(path, {"model.norm.weight": torch.zeros(64)} | tensors)
    assert_array_equal(logits(sharded), expected)


def test_the_only_weights_file_may_have_any_name(folder, expected):
    (folder / "model.safetensors").rename(folder / "final.safetensors")
    for name in ("._final.safetensors", "adapter_model.safetensors"):
        (folder / name).write_bytes(b"stray")
    assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."]
)
def test_prefixes_left_by_training_wrappers_are_dropped(folder, expected, prefix):
    path = folder / "model.safetensors"
    write_tensors(path, {prefix + name: tensor for name, tensor in read_tensors(path).items()})
    assert_array_equal(logits(folder), expected)


def test_old_rope_tables_are_ignored(folder, expected):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)})
    assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize("form", SAVED)
def test_text_files_are_read_as_editors_save_them(tiny, folder, expected, form):
    for path in folder.glob("*.json"):
        path.write_bytes(SAVED[form](f"\n\n{path.read_text('utf-8')}\n\n"))
    template = folder / "chat_template.jinja"
    template.write_bytes(SAVED[form](template.read_text("utf-8") + "\n"))
    assert_array_equal(logits(folder), expected)
    chat = [{"role": "user", "content": "the tree"}]
    assert load(folder).tokenize(chat) == load(tiny).tokenize(chat)


@pytest.mark.parametrize("name", ["модель 日本語 🌲", "[red]v1.5", "from.gguf", "é" * 120])
def test_a_folder_may_have_any_name(folder, expected, name):
    assert_array_equal(logits(str(folder.rename(folder.with_name(name)))), expected)


def test_a_relative_folder_wins_over_a_hub_id(folder, expected, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert_array_equal(logits(folder.name), expected)
