"""The weights that a tensor's codes and records stand for, by docs/native-file.md."""

import re

import numpy as np
import torch

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _floats(data, kind="f16"):
    return torch.tensor(np.ascontiguousarray(data)).view(_FLOATS[kind]).double().numpy()


def _signed(*sizes):
    return np.array([*sizes, *(-size for size in sizes)])


_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_LEVELS = {
    "iq4": _IQ4,
    "iq4xs": _IQ4,
    "iq3s": _signed(*range(1, 16, 2)),
    "iq3xxs": _signed(*range(1, 14, 2), 15.5),
    "iq2": _signed(1, 7, 8, 9, 25, 43, 0, 0) / 8,
    "mxfp4": _signed(0, 0.5, 1, 1.5, 2, 3, 4, 6),
}


def _from_table(kind, codes, records):
    if kind == "mxfp4":
        scales = np.where(records == 0, 0, 2.0 ** (records - 127.0))
    elif kind == "iq4":
        scales = _floats(records)
    else:
        records = records.reshape(-1, 18 if kind == "iq2" else 10)
        scales = _floats(records[:, :2]) * records[:, 2:].view(np.int8)
    return scales.reshape(-1, 1) * _LEVELS[kind][codes.reshape(scales.size, -1)]


def weights_of(tensor):
    codes, records = tensor.read(slice(0, tensor.rows))
    if tensor.dtype in _LEVELS:
        return _from_table(tensor.dtype, codes, records).astype(np.float32).reshape(tensor.shape)
    affine = re.fullmatch(r"a\dg\d+(\D\w+)", tensor.dtype)
    named = re.match(r"..g(\d+)", tensor.dtype)
    span = int(named[1]) if named else {"q": 32, "k": 256}[tensor.dtype[0]]
    codes = codes.reshape(-1, span).astype(np.float64)
    records, centre = records.reshape(len(codes), -1), 2 ** (int(tensor.dtype[1]) - 1)
    assert codes.max() < 2 * centre
    if affine:
        scale, bias = np.hsplit(_floats(records, affine[1]), 2)
        weights = scale * codes + bias
    elif tensor.dtype[0] == "q":
        weights = _floats(records) * (codes - centre)
    elif tensor.dtype in ("k4h", "k6h"):
        steps = records[:, 2:].view(np.int8).repeat(16, axis=1)
        weights = _floats(records[:, :2]) * steps * (codes - centre)
    else:
        scale, floor = np.hsplit(_floats(records[:, :4]), 2)
        steps, depths = np.hsplit(
            records[:, 4:].view(np.int8).repeat(16 if tensor.dtype == "k2" else 32, axis=1), 2
        )
        weights = scale * steps * codes - floor * depths
    return weights.astype(np.float32).reshape(tensor.shape)
