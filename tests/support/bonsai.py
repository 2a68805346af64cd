"""Tiny ternary Bonsai checkpoints. The transformers model adopts their weights, rotated back."""

import itertools

import gguf
import numpy as np
import torch

from support.checkpoints import edit_json, write_tensors
from support.gguf_files import contents_of
from support.gguf_layout import places
from support.mlx_files import converted_tensors
from support.reference import is_matrix
from support.tiny import HYBRID, make_model

PREFIX = "prism.hadamard."
# The three widths of input differ, and each is several blocks of 128.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 12,
    "linear_value_head_dim": 64,
}
# Their numbers, and the weights of a block.
KINDS = {"Q2_0": (42, 64), "Q1_0": (41, 128), "PQ2_0": (142, 128), "PTQ1_0": (143, 128)}
EARLY = "early Q2_0"


def make_bonsai(family=HYBRID, **config):
    return make_model(family, **SIZES | config)


def random_signs(width):
    return np.random.default_rng(width).choice([-1, 1], width)


def unrotated(weights, block, signs):
    shared = np.arange(block)[:, None] & np.arange(block)
    parity = sum(shared >> bit & 1 for bit in range(block.bit_length())) % 2
    turned = weights.reshape(-1, block) @ ((1 - 2 * parity) / block**0.5)
    return turned.reshape(weights.shape) * signs


def _random_digits(random, shape, group, choices=(0, 1, 2)):
    digits = random.choice(choices, (np.prod(shape) // group, group)).astype(np.uint8)
    scales = random.uniform(0.7, 1.3, (len(digits), 1)) * 1.5 / shape[-1] ** 0.5 / digits.std()
    scales = scales.astype(np.float16)
    return digits, scales, ((digits - 1.0) * scales).reshape(shape)


def _two_bits(digits):
    return (digits.reshape(len(digits), -1, 4) << np.arange(0, 8, 2)).sum(-1).astype(np.uint8)


def _base_three(digits, count):
    """Of `count` digits in each byte, the first is the most significant of five."""
    places = 3 ** np.arange(4, 4 - count, -1)[:, None]
    number = (digits.reshape(len(digits), count, -1) * places).sum(1)
    return (-(-number * 256 // 243)).astype(np.uint8)


def random_ternary(random, kind, shape):
    """Its bytes, row by row, and its weights. Q2_0 has a fourth level, which Bonsai leaves out."""
    group = KINDS.get(kind, KINDS["PQ2_0"])[1]
    choices = {"Q1_0": (0, 2), "Q2_0": (0, 0, 0, 1, 2, 3)}.get(kind, (0, 1, 2))
    digits, scales, weights = _random_digits(random, shape, group, choices)
    parts = [scales.view(np.uint8), _two_bits(digits)]
    if kind == "Q1_0":
        parts[1] = np.packbits(digits // 2, axis=1, bitorder="little")
    elif kind == "PTQ1_0":
        runs = zip(np.split(digits, [80, 120], axis=1), (5, 5, 4), strict=True)
        parts = [*(_base_three(run, count) for run, count in runs), parts[0]]
    return np.concatenate(parts, axis=1).reshape(*shape[:-1], -1), weights


def as_tensor(kind, data, shape):
    """For Contents. The gguf package lacks these types, but takes any for an array of int8."""
    return data.view(np.int8), KINDS["Q2_0" if kind == EARLY else kind][0], shape


@torch.no_grad()
def bonsai_gguf(model, kinds=("Q2_0",), block=128, signed=True, grouped=True, **options):
    """Matrices take the `kinds` in turn, and with a `block` of 0 are not rotated. Returns the
    contents, and the names of the parameters that are quantised."""
    contents = contents_of(model, **options)
    random, turns = np.random.default_rng(0), itertools.cycle(kinds)
    rotated, quantized, widths = [], set(), set()
    for name, parts in places(model, options.get("joined", ())).items():
        first = model.get_parameter(parts[0][0])
        if not is_matrix(parts[0][0], first):
            continue
        shape, kind = contents.tensors[name][0].shape, next(turns)
        data, weights = random_ternary(random, kind if kind in (*KINDS, EARLY) else "PQ2_0", shape)
        if kind in (*KINDS, EARLY):
            contents.tensors[name] = as_tensor(kind, data, shape)
            quantized |= {parameter for parameter, _ in parts}
        else:
            contents.tensors[name] = weights.astype(np.float32), None
            if kind == "F16":
                contents.tensors[name] = weights.astype(np.float16), gguf.GGMLQuantizationType.F16
        if block:
            weights = unrotated(weights, block, random_signs(shape[-1]) if signed else 1)
            rotated.append(name)
            widths.add(shape[-1])
        for parameter, at in parts:
            to = (
                np.arange(at.size).reshape(at.shape)
                if block and grouped and "ssm_out" in name
                else at
            )
            model.get_parameter(parameter).detach().numpy().ravel()[to] = weights[: len(at)]
            weights = weights[len(at) :]
    if block:
        contents.metadata |= hadamard_keys(
            rotated, block, sorted(widths) if signed else [], grouped
        )
    return contents, quantized


def hadamard_keys(rotated, block, widths, grouped):
    tied = "output.weight" not in rotated
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if widths else "identity",
        "weight_names": [name for name in rotated if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": grouped,
    }
    if widths:
        signs = np.concatenate([random_signs(width) for width in widths])
        keys |= {"sign_widths": widths, "sign_values": signs.tolist()}
    return {PREFIX + key: value for key, value in keys.items()}


@torch.no_grad()
def save_mlx_bonsai(folder, model, dtype=torch.float16):
    """Blocks change from module to module. Returns the names of the quantised parameters."""
    random, blocks = np.random.default_rng(0), itertools.cycle([128, 64, 0])
    tensors, modules = {}, []
    for name, values in converted_tensors(model).items():
        if not is_matrix(name, values):
            tensors[name] = values.contiguous()
            continue
        module, block, rows = name.removesuffix(".weight"), next(blocks), len(values)
        digits, scales, _ = _random_digits(random, values.shape, 128)
        scales = torch.tensor(scales).to(dtype)
        weights = ((digits - 1.0) * scales.double().numpy()).reshape(values.shape)
        tensors[name] = torch.tensor(_two_bits(digits).view(np.uint32).reshape(rows, -1))
        tensors[f"{module}.scales"] = scales.reshape(rows, -1)
        tensors[f"{module}.biases"] = -scales.reshape(rows, -1)
        if block:
            signs = random.choice([-1, 1], values.shape[-1])
            tensors[f"{module}.signs"] = torch.tensor(signs, dtype=torch.float32)
            weights = unrotated(weights, block, signs)
        values.copy_(torch.tensor(weights))
        path = module.removeprefix("language_model.")
        modules.append({"path": path, "block": block, "embedding": "embed_tokens" in path})
    model.config.save_pretrained(folder)
    settings = {"modules": modules, "quantization": {"bits": 2, "group_size": 128}}
    edit_json(folder / "config.json", model_type="prism_hadamard_qwen35", **settings)
    write_tensors(folder / "model.safetensors", tensors)
    return [f"{module['path']}.weight" for module in modules]
