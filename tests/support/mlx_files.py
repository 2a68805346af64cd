"""Tiny models in the layout of mlx-lm's converter. `make test-peers` runs the converter itself."""

import itertools

import numpy as np
import torch

from support.checkpoints import edit_json, write_tensors


def converted_tensors(model):
    hybrid = model.config.model_type.startswith("qwen3_5")
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach()
        if "conv1d" in name:
            values = values.transpose(1, 2).contiguous()
        elif hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        name = "language_model." * hybrid + name.replace(".experts.", ".switch_mlp.")
        if model.config.model_type.startswith("gemma"):
            name = name.replace(".switch_mlp.", ".experts.switch_glu.")
        else:
            name = name.replace(".router.", ".router.layer.")
        if name.endswith("gate_up_proj"):
            for half, part in zip(("gate", "up"), values.chunk(2, dim=1), strict=True):
                tensors[f"{name.replace('gate_up', half)}.weight"] = part
        else:
            tensors[name + ".weight" * (".switch_" in name)] = values
    return tensors


def random_matrix(random, shape, bits, group, dtype):
    """Its three tensors, and its weights. Half of the scales are negative."""
    codes = random.integers(0, 2**bits, shape, np.uint8)
    groups = (*shape[:-1], shape[-1] // group)
    step = 1.5 / shape[-1] ** 0.5 / codes.std()
    scales = step * random.uniform(0.7, 1.3, groups) * random.choice([-1, 1], groups)
    biases = -scales * ((2**bits - 1) / 2 + random.uniform(-0.3, 0.3, groups))
    scales, biases = (torch.tensor(values).to(dtype) for values in (scales, biases))
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(*shape[:-1], -1), axis=-1, bitorder="little")
    scale, bias = (part.float().repeat_interleave(group, -1) for part in (scales, biases))
    parts = {"weight": torch.tensor(packed.view(np.uint32)), "scales": scales, "biases": biases}
    return parts, scale * torch.tensor(codes) + bias


def save_mlx(folder, model, formats, dtype=torch.bfloat16):
    """Matrices take the `formats`, pairs of bits and group size, in turn.

    They are random, and the model gets the same weights. Returns the names of its parameters that
    are quantised.
    """
    random, turns = np.random.default_rng(0), itertools.cycle(formats)
    tensors, storages = {}, set()
    for name, values in converted_tensors(model).items():
        bits, group = next(turns) if values.ndim > 1 else (0, 0)
        if not bits or values.shape[-1] % group:
            tensors[name] = values.contiguous()
            continue
        parts, weights = random_matrix(random, values.shape, bits, group, dtype)
        tensors |= {name.removesuffix("weight") + kind: part for kind, part in parts.items()}
        values.copy_(weights)
        storages.add(values.untyped_storage().data_ptr())
    model.config.save_pretrained(folder)
    bits, group = formats[0]
    edit_json(folder / "config.json", quantization={"bits": bits, "group_size": group})
    write_tensors(folder / "model.safetensors", tensors)
    return [n for n, p in model.named_parameters() if p.untyped_storage().data_ptr() in storages]
