"""The ways in which hybrid and MoE checkpoints are laid out all give the same logits."""

import pytest
import torch
from numpy.testing import assert_array_equal

from support.checkpoints import (
    edit_json,
    edit_tensors,
    logits,
    read_tensors,
    refusal,
    write_tensors,
)
from support.llms import load
from support.mlx_files import converted_tensors
from support.reference import IDS, assert_implied
from support.tiny import HYBRID, HYBRID_MOE, MOE, make_model, make_multimodal, save_model


def names_in(folder):
    return " ".join(read_tensors(folder / "model.safetensors"))


@pytest.mark.parametrize("family", [HYBRID, HYBRID_MOE])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_published_multimodal_layout(tmp_path, family, tied):
    model = make_multimodal(family, tie_word_embeddings=tied)
    save_model(tmp_path, model, tokenizer=False)
    assert "model.visual." in names_in(tmp_path)
    assert "model.language_model." in names_in(tmp_path)
    assert ("lm_head" in names_in(tmp_path)) != tied
    assert_implied(load(tmp_path).logits(IDS), model)


@pytest.mark.parametrize("family", [MOE, HYBRID_MOE])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "single"])
def test_experts_may_be_fused_or_single(tmp_path, family, fused):
    model = make_model(family)
    tensors = {}
    for name, values in model.state_dict().items():
        if fused or ".experts." not in name:
            tensors[name] = values
            continue
        module, _, kind = name.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(values):
            for part, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                tensors[f"{module}.{expert}.{part}.weight"] = rows
    model.config.save_pretrained(tmp_path)
    write_tensors(tmp_path / "model.safetensors", tensors)
    assert_implied(load(tmp_path).logits(IDS), model)

    lost = "model.layers.1.mlp.experts." + ("down_proj" if fused else "4.up_proj.weight")
    edit_tensors(tmp_path, {lost: None})
    assert lost in refusal(tmp_path)


@pytest.mark.parametrize("converted", [False, True], ids=["raw", "converted"])
@pytest.mark.parametrize("mtp", [False, True], ids=["no-mtp", "mtp"])
def test_norms_get_their_one_exactly_once(tmp_path, converted, mtp):
    model = make_model(HYBRID)
    expected = logits(save_model(tmp_path, model, tokenizer=False))
    tensors = converted_tensors(model) if converted else model.state_dict()
    if mtp:
        layer = {n.partition(".2.")[2]: t for n, t in tensors.items() if ".layers.2." in n}
        tensors |= {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        tensors |= {f"mtp.{name}.weight": torch.ones(64) for name in norms}
        tensors["mtp.fc.weight"] = torch.ones(64, 128)
    write_tensors(tmp_path / "model.safetensors", tensors)
    assert_array_equal(logits(tmp_path), expected)


def test_without_layer_types_the_interval_decides(tmp_path):
    expected = logits(save_model(tmp_path, make_model(HYBRID), tokenizer=False))
    edit_json(tmp_path / "config.json", layer_types=..., full_attention_interval=3)
    assert_array_equal(logits(tmp_path), expected)


def test_each_tensor_is_read_in_its_own_type(tmp_path):
    """Published weights are bf16, but for two tensors of each delta layer."""
    model = make_model(HYBRID)
    for name, parameter in model.named_parameters():
        if not name.endswith(("A_log", "linear_attn.norm.weight")):
            parameter.data = parameter.data.bfloat16()
    model.config.save_pretrained(tmp_path)
    write_tensors(tmp_path / "model.safetensors", model.state_dict())
    assert_implied(load(tmp_path).logits(IDS), model.float())
