"""MXFP4 and FP8 in safetensors, against transformers' own readers of them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kapitsa._formats.config import Config
from kapitsa._formats.safetensors_file import list_tensors
from kapitsa._formats.scaled import with_scales_applied
from support.checkpoints import edit_json, edit_tensors, logits, refusal, refusal_of, write_tensors
from support.llms import load
from support.mlx_files import converted_tensors
from support.native_weights import weights_of
from support.reference import IDS, assert_implied, is_matrix
from support.tiny import MOE, make_model, save_model

MODULE = "model.layers.1.mlp.up_proj"


def read(tmp_path, tensors):
    write_tensors(tmp_path / "w", tensors)
    return with_scales_applied(list_tensors([tmp_path / "w"], {}), Config({}))


def random_mxfp4(shape, exponents):
    """The codes, the exponents and the weights of a stack of matrices."""
    random, groups = np.random.default_rng(sum(shape)), (*shape[:-1], shape[-1] // 32)
    blocks = torch.tensor(random.integers(0, 256, (*groups, 16), np.uint8))
    scales = torch.tensor(random.integers(*exponents, groups, np.uint8))
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def test_blocks_and_scales_are_one_tensor_whose_rows_can_be_picked(tmp_path):
    blocks, scales, weights = random_mxfp4((3, 6, 2880), (1, 250))
    [(name, tensor)] = read(tmp_path, {"w_blocks": blocks, "w_scales": scales}).items()
    assert name == "w"
    assert_array_equal(weights_of(tensor), weights)
    assert_array_equal(weights_of(tensor.pick(np.arange(1, 18, 2))), weights[:, 1::2].flatten(0, 1))
    assert "w_scales" in refusal_of(read, tmp_path, {"w_blocks": blocks, "w_scales": scales[1:]})


@pytest.mark.parametrize("layout", ["mlx", "blocks"])
def test_experts_in_mxfp4(tmp_path, layout):
    model = make_model(MOE, hidden_size=96, moe_intermediate_size=160)
    tensors = {}
    for name, values in converted_tensors(model).items():
        if values.ndim < 3:
            tensors[name] = values
            continue
        blocks, scales, weights = random_mxfp4(values.shape, (121, 124))
        values.copy_(weights)
        if layout == "mlx":
            tensors[name] = blocks.flatten(-2).view(torch.uint32)
            tensors[name.replace(".weight", ".scales")] = scales
        else:
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization={"mode": "mxfp4"})
    write_tensors(tmp_path / "model.safetensors", tensors)
    quantized = [name for name, values in model.named_parameters() if values.ndim == 3]
    assert_implied(load(tmp_path).logits(IDS), model, quantized)

    name = next(name for name in tensors if name.endswith("scales"))
    edit_tensors(tmp_path, {name: torch.full_like(tensors[name], 255)})
    assert "not finite" in refusal(tmp_path)


def test_every_fp8_value_is_read_as_torch_reads_it(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).reshape(2, 2, 64)
    scales = torch.tensor([3.0, 0.5]).reshape(2, 1, 1)
    tensor = read(tmp_path, {"w": codes, "w_scale_inv": scales})["w"]
    assert_array_equal(tensor.floats(), codes.float() * scales)


def save_fp8(folder, scheme, tile, suffix):
    """Returns the logits of the same weights as floats, quantised by Kapitsa."""
    model, stored = make_model(), {}
    for name, values in model.state_dict().items():
        if is_matrix(name, values) and "layers" in name:
            size = [side or whole for side, whole in zip(tile, values.shape, strict=True)]
            most = torch.nn.functional.max_pool2d(values.abs()[None], size, ceil_mode=True)[0]
            scales = most / 400
            spread = torch.kron(scales, torch.ones(size))[: len(values), : values.shape[1]]
            stored[name] = (values / spread).to(torch.float8_e4m3fn)
            stored[name + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            stored[name.replace("weight", "input_scale")] = torch.ones(1)
            values.copy_(stored[name].float() * spread)
    expected = logits(save_model(folder, model), quantize="auto")
    edit_tensors(folder, stored)
    edit_json(folder / "config.json", quantization_config=scheme)
    return expected


@pytest.mark.parametrize(
    ("scheme", "tile", "suffix"),
    [
        ({"quant_method": "fp8", "weight_block_size": [40, 24]}, (40, 24), "_scale_inv"),
        ({"quant_method": "fp8", "weight_block_size": None}, (0, 0), "_scale_inv"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, (1, 0), "_scale"),
    ],
    ids=["tiles", "matrices", "rows"],
)
def test_fp8_is_quantised_as_its_values_would_be(tmp_path, scheme, tile, suffix):
    expected = save_fp8(tmp_path, scheme, tile, suffix)
    assert_array_equal(logits(tmp_path, quantize="auto"), expected)


@pytest.mark.parametrize(("scales", "cause"), [(None, "no scale"), (torch.ones(7, 5), "[7, 5]")])
def test_fp8_without_fitting_scales_is_refused(tmp_path, scales, cause):
    save_fp8(tmp_path, {"quant_method": "fp8"}, (0, 0), "_scale_inv")
    edit_tensors(tmp_path, {f"{MODULE}.weight_scale_inv": scales})
    message = refusal(tmp_path)
    assert MODULE in message
    assert cause in message
