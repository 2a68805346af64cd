"""Folders from mlx-lm's own converter give the logits that their weights imply."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch

from kapitsa._loading import hub
from support.checkpoints import edit_json, refusal, write_tensors
from support.llms import load
from support.mlx_files import converted_tensors
from support.published import pack_experts, wrap_as_multimodal
from support.reference import IDS, assert_implied
from support.tiny import (
    GEMMA3,
    GEMMA4,
    GEMMA4_MOE,
    GPT_OSS,
    GRANITE,
    GRANITE_MOE,
    HYBRID,
    HYBRID_MOE,
    MOE,
    SMOL,
    SMOLLM3,
    longrope,
    make_model,
    make_multimodal,
    save_model,
)

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 32,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


@torch.no_grad()
def adopt(model, folder):
    """Gives the model the folder's weights as MLX reads them, and names the quantised ones."""
    stored, storages = mx.load(str(folder / "model.safetensors")), set()
    stored = {name.removeprefix("language_model."): values for name, values in stored.items()}
    parameters = dict(model.named_parameters())
    for name, values in converted_tensors(model).items():
        name = name.removeprefix("language_model.")
        module, weights = name.removesuffix(".weight"), stored[name]
        if f"{module}.scales" in stored and f"{module}.biases" not in stored:
            weights = mx.dequantize(weights, stored[f"{module}.scales"], mode="mxfp4")
            storages.add(values.untyped_storage().data_ptr())
        elif f"{module}.scales" in stored:
            scales, biases = (
                stored[f"{module}.{x}"].astype(mx.float32) for x in ("scales", "biases")
            )
            columns = values.shape[-1]
            sizes = columns // scales.shape[-1], 32 * weights.shape[-1] // columns
            weights = mx.dequantize(weights, scales, biases, *sizes)
            storages.add(values.untyped_storage().data_ptr())
        weights = torch.from_numpy(np.array(weights.astype(mx.float32)))
        if name.endswith("norm.weight"):  # which may be a shifted copy
            parameters[name] += weights - values
        elif "conv1d" in name:
            parameters[name].copy_(weights.transpose(1, 2))
        else:
            values.copy_(weights)
    return [name for name, p in parameters.items() if p.untyped_storage().data_ptr() in storages]


def convert(tmp_path, family, **options):
    own = {"head_dim": SIZES["hidden_size"] // 4} if family.startswith(GRANITE) else {}
    model = published = make_model(family, **SIZES | own)
    if family in (HYBRID, HYBRID_MOE):
        published = make_multimodal(family, full_attention_interval=3, **SIZES)
        model.model, model.lm_head = published.model.language_model, published.lm_head
    # mlx-lm reads only the experts and config keys that these families are published with.
    save_model(tmp_path / "original", published)
    if family == HYBRID_MOE:
        write_tensors(tmp_path / "original" / "model.safetensors", published.state_dict())
    if family in (MOE, SMOLLM3, GRANITE, GRANITE_MOE):
        theta = model.config.rope_parameters["rope_theta"]
        edit_json(tmp_path / "original" / "config.json", num_experts=6, rope_theta=theta)
    mlx_lm.convert(str(tmp_path / "original"), str(tmp_path / "mlx"), **options)
    return model, tmp_path / "mlx"


@pytest.mark.parametrize("family", [MOE, HYBRID, HYBRID_MOE])
def test_an_unquantised_conversion_equals_the_original(tmp_path, family):
    model, folder = convert(tmp_path, family, dtype="float32")
    assert_implied(load(folder).logits(IDS), model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((HYBRID, {"q_bits": bits, "q_group_size": 32}) for bits in (2, 3, 5, 6, 8)),
        (HYBRID, {"quant_predicate": "mixed_3_6", "dtype": "float16"}),
        (HYBRID_MOE, {"dtype": "bfloat16"}),
        (MOE, {"dtype": "bfloat16"}),
        ("qwen2", {"q_group_size": 128}),
        (SMOLLM3, {}),
        (GRANITE, {}),
        (GRANITE_MOE, {}),
        (MOE, {"q_mode": "mxfp4"}),
    ],
)
def test_tiny_quantised_models(tmp_path, family, options):
    model, folder = convert(tmp_path, family, quantize=True, **options)
    quantized = adopt(model, folder)
    assert len(quantized) > 10
    assert_implied(load(folder).logits(IDS), model, quantized)


@pytest.mark.parametrize(
    ("family", "config", "wrapper"),
    [
        (GEMMA3, {}, "Gemma3"),
        (GEMMA4, GEMMA4_MOE | {"global_head_dim": 64, "hidden_size_per_layer_input": 64}, "Gemma4"),
        ("mistral", {}, None),
        ("ministral3", {}, "Mistral3"),
        ("phi3", longrope(16), None),
    ],
)
def test_families_with_windows_or_stretched_rope(tmp_path, family, config, wrapper):
    model, original = make_model(family, **SIZES | config), tmp_path / "original"
    save_model(original, model)
    if family == GEMMA4:  # mlx-lm reads the keys that it is published with
        older = {"global_head_dim": 64, "num_global_key_value_heads": 1}
        edit_json(original / "config.json", per_layer_config=..., **older)
    if family == "phi3":
        edit_json(original / "config.json", rope_parameters=..., rope_theta=1e4, **config)
    if wrapper:
        wrap_as_multimodal(original, wrapper, "language_model.model.")
        edit_json(original / "config.json", vocab_size=model.config.vocab_size)
    mlx_lm.convert(str(original), str(tmp_path / "floats"), dtype="float32")
    assert_implied(load(tmp_path / "floats").logits(IDS), model)
    mlx_lm.convert(str(original), str(tmp_path / "mlx"), quantize=True)
    assert_implied(load(tmp_path / "mlx").logits(IDS), model, adopt(model, tmp_path / "mlx"))


def test_gpt_oss_with_mxfp4_experts(tmp_path):
    model, original = make_model(GPT_OSS, **SIZES), tmp_path / "original"
    pack_experts(save_model(original, model), model)
    mlx_lm.convert(str(original), str(tmp_path / "mlx"), dtype="float32")
    experts = [name for name in model.state_dict() if name.endswith("_proj")]
    assert_implied(load(tmp_path / "mlx").logits(IDS), model, experts)


def test_nvfp4_is_refused(tmp_path):
    _, folder = convert(tmp_path, HYBRID, quantize=True, q_mode="nvfp4")
    assert "quantised with nvfp4" in refusal(folder)


def test_smollm2_at_4_bits(tmp_path, smol, check_smol):
    mlx_lm.convert(str(hub.fetch(SMOL)), str(tmp_path / "mlx"), quantize=True)
    llm = load(tmp_path / "mlx")
    ids = check_smol(llm)
    assert_implied(llm.logits(ids), smol, adopt(smol, tmp_path / "mlx"), ids)
