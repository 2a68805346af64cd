"""The weights that a tensor's codes and records stand for, by docs/native-file.md."""

import re

import numpy as np
import torch

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _floats(data, kind="f16"):
    return torch.tensor(np.ascontiguousarray(data)).view(_FLOATS[kind]).double().numpy()


def weights_of(tensor):
    codes, records = tensor.read(slice(0, tensor.rows))
    affine = re.fullmatch(r"a\dg(\d+)(\w+)", tensor.dtype)
    span = int(affine[1]) if affine else {"q": 32, "k": 256}[tensor.dtype[0]]
    codes = codes.reshape(-1, span).astype(np.float64)
    records, centre = records.reshape(len(codes), -1), 2 ** (int(tensor.dtype[1]) - 1)
    assert codes.max() < 2 * centre
    if affine:
        scale, bias = np.hsplit(_floats(records, affine[2]), 2)
        weights = scale * codes + bias
    elif span == 32:
        weights = _floats(records) * (codes - centre)
    elif tensor.dtype == "k6h":
        steps = records[:, 2:].view(np.int8).repeat(16, axis=1)
        weights = _floats(records[:, :2]) * steps * (codes - centre)
    else:
        scale, floor = np.hsplit(_floats(records[:, :4]), 2)
        steps, depths = np.hsplit(records[:, 4:].view(np.int8).repeat(32, axis=1), 2)
        weights = scale * steps * codes - floor * depths
    return weights.astype(np.float32).reshape(tensor.shape)
