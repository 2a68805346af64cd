"""MLX affine checkpoints give the logits that their weights imply."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa._formats import mlx
from kapitsa._formats.safetensors_file import list_tensors
from support.checkpoints import edit_tensors, logits, read_tensors, refusal, write_tensors
from support.llms import load
from support.mlx_files import random_matrix, save_mlx
from support.native_weights import weights_of
from support.reference import IDS, assert_implied
from support.tiny import GRANITE_MOE, HYBRID, HYBRID_MOE, MOE, SMOLLM3, make_model

BITS = (2, 3, 4, 5, 6, 8)
SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64}
MIXED = [(4, 64), (6, 32), (8, 128), (3, 32), (5, 64), (2, 32), (4, 128)]
MODULE = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    ("group", "dtype"), [(32, torch.float16), (64, torch.bfloat16), (128, torch.float32)]
)
def test_codes_and_scales_are_kept_exactly(tmp_path, bits, group, dtype):
    parts, weights = random_matrix(np.random.default_rng(0), (2, 3, 256), bits, group, dtype)
    write_tensors(tmp_path / "w", parts)
    stored = list_tensors([tmp_path / "w"], {})
    tensor = mlx.combine(stored["weight"], stored["scales"], stored["biases"], 256)
    # The product is rounded before the bias is added, and each is below the largest weight twice.
    rounding = 4 * 2**-24 * weights.abs().max().item()
    np.testing.assert_allclose(weights_of(tensor), weights, rtol=0, atol=rounding)


@pytest.mark.parametrize("bits", BITS)
def test_each_width(tmp_path, bits):
    model = make_model("qwen3", tie_word_embeddings=bits < 5, **SIZES)
    quantized = save_mlx(tmp_path, model, [(bits, 64)])
    assert_implied(load(tmp_path).logits(IDS), model, quantized)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        (MOE, torch.float16),
        (HYBRID, torch.float32),
        (HYBRID_MOE, torch.bfloat16),
        (SMOLLM3, torch.bfloat16),
        (GRANITE_MOE, torch.float16),
    ],
)
def test_widths_and_groups_that_change_from_matrix_to_matrix(tmp_path, family, dtype):
    model = make_model(family, **SIZES)
    quantized = save_mlx(tmp_path, model, MIXED, dtype)
    assert_implied(load(tmp_path).logits(IDS), model, quantized)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_prefixes_and_vision_tensors_change_nothing_in_a_mixed_file(tmp_path, prefix):
    save_mlx(tmp_path, make_model(HYBRID, **SIZES), [(4, 64)] * 9 + [(6, 64)])
    expected = logits(tmp_path)
    tensors = read_tensors(tmp_path / "model.safetensors")
    renamed = {
        name.replace("language_model.model.", prefix).removeprefix("language_model."): tensor
        for name, tensor in tensors.items()
    }
    vision = {
        f"{tower}.blocks.0.norm1.weight": torch.ones(8)
        for tower in ("vision_tower", "model.visual")
    }
    write_tensors(tmp_path / "model.safetensors", renamed | vision)
    assert_array_equal(logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"biases": None}, "biases is missing"),
        ({"scales": None}, "u32"),
        ({"scales": torch.ones(128, 8, dtype=torch.uint8), "biases": None}, "nvfp4"),
        ({"biases": torch.ones(128, 4, dtype=torch.bfloat16)}, "[128, 4]"),
        ({"weight": torch.tensor(np.ones((128, 28), np.uint32))}, "[128, 28]"),
        ({"weight": torch.tensor(np.ones((127, 16), np.uint32))}, "[127, 16]"),
        ({"scales": torch.full((128, 2), torch.inf, dtype=torch.bfloat16)}, "finite"),
    ],
)
def test_an_inconsistent_matrix_is_named(tmp_path, changes, cause):
    save_mlx(tmp_path, make_model("qwen3", **SIZES), [(4, 64)])
    edit_tensors(tmp_path, {f"{MODULE}.{kind}": tensor for kind, tensor in changes.items()})
    message = refusal(tmp_path)
    assert MODULE in message
    assert cause in message
