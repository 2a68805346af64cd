"""GPTQ, AWQ and compressed-tensors checkpoints hold exactly the weights that they stand for."""

import pytest
import torch
from numpy.testing import assert_array_equal

from kapitsa._formats import tensors
from kapitsa._models.checkpoint import read_folder
from support.checkpoints import edit_json, edit_tensors, refusal
from support.integer_files import save_integers
from support.llms import load
from support.native_weights import weights_of
from support.reference import IDS, assert_implied
from support.tiny import make_model

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
F16, BF16 = torch.float16, torch.bfloat16


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("method", "group", "symmetric", "scales", "native"),
    [
        ("gptq", 128, True, F16, "g128f16"),
        ("gptq", 32, False, F16, "g32f32"),
        ("gptq_v2", None, False, F16, "g128f32"),
        ("awq", 64, False, F16, "g64f32"),
        ("pack-quantized", 32, True, BF16, "g32bf16"),
        ("pack-quantized", 128, False, BF16, "g128f32"),
        ("int-quantized", None, True, BF16, "g128bf16"),
        ("int-quantized", 64, False, F16, "g64f32"),
    ],
)
def test_the_codes_are_kept(tmp_path, monkeypatch, bits, method, group, symmetric, scales, native):
    monkeypatch.setattr(tensors, "_SLICE_VALUES", 13 * 256)  # so that slices part within a word
    bits = 8 if method == "int-quantized" else bits
    model = make_model(**SIZES)
    quantized = save_integers(tmp_path, model, method, bits, group, symmetric, scales)
    down = read_folder(tmp_path).tensors["layers.1.feed_forward.down"]
    assert down.dtype == f"a{bits}{native}"
    assert_array_equal(weights_of(down), model.model.layers[1].mlp.down_proj.weight.detach())
    assert_implied(load(tmp_path, quantize="auto").logits(IDS), model, quantized)


@pytest.mark.parametrize("method", ["gptq", "pack-quantized"])
@pytest.mark.parametrize(("group", "shuffled"), [(32, True), (16, False)])
def test_groups_that_no_kernel_has_count_as_floats(tmp_path, method, group, shuffled):
    model = make_model(**SIZES)
    save_integers(tmp_path, model, method, 4, group, False, F16, shuffled)
    assert_implied(load(tmp_path, quantize="none").logits(IDS), model)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("gptq", "qzeros", None),
        ("gptq", "qzeros", torch.zeros(4, 6, dtype=torch.int32)),
        ("gptq", "g_idx", torch.full((128,), 4, dtype=torch.int32)),
        ("awq", "scales", torch.ones(3, 128)),
        ("awq", "scales", torch.full((4, 128), torch.inf)),
        ("pack-quantized", "weight_shape", torch.tensor([128, 10**15])),
        ("pack-quantized", "weight_scale", torch.ones(64, 4)),
        ("pack-quantized", "weight_zero_point", torch.zeros(3, 4, dtype=torch.int32)),
    ],
)
def test_parts_that_do_not_fit_are_named(tmp_path, method, name, value):
    save_integers(tmp_path, make_model(**SIZES), method, 4, 32, False, F16)
    edit_tensors(tmp_path, {f"model.layers.0.self_attn.o_proj.{name}": value})
    assert "layers.0.self_attn.o_proj" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
    ],
)
def test_other_variants_are_refused_by_name(folder, scheme, cause):
    edit_json(folder / "config.json", quantization_config=scheme)
    assert cause in refusal(folder)
