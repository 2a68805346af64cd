"""MLX's quantised matrices: codes, scales and, for weight = scale * code + bias, biases."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.rotation import check_width, rotated_back
from kapitsa._formats.tensors import Block, Bytes, Tensor, as_floats, nibbles, quarters, ternary
from kapitsa._formats.weight_types import AFFINE_FLOATS, FLOATS, affine_type

_BITS = (2, 3, 4, 5, 6, 8)
_TERNARY = {"a2g64f16": "q2g64", "a2g128f16": "q2g128"}


def combine(codes: Tensor, scales: Tensor, biases: Tensor | None, columns: int) -> Tensor:
    """The bits and the group size follow from the shapes, which are surer than the config."""
    if scales.dtype == "u8" and biases is None:
        return _mxfp4(codes, scales, columns)
    if biases is None:
        raise KapitsaError(f"tensor {scales.name.removesuffix('scales')}biases is missing")
    consistent = (
        codes.dtype == "u32"
        and scales.dtype in FLOATS
        and (biases.dtype, biases.shape) == (scales.dtype, scales.shape)
        and len(codes.shape) == len(scales.shape) >= 2
        and codes.shape[:-1] == scales.shape[:-1]
    )
    bits = 32 * codes.shape[-1] / columns if consistent else 0
    group = columns / max(1, scales.shape[-1]) if consistent else 0
    if bits not in _BITS or not (native := affine_type(bits, group, scales.dtype)):
        found = ", ".join(f"{t.dtype} {list(t.shape)}" for t in (codes, scales, biases))
        raise KapitsaError(
            f"tensor {codes.name} with its scales and biases ({found}) is not an MLX matrix of "
            f"{columns} columns, 2 to 8 bits and groups of 32, 64 or 128"
        )

    def reader(rows: slice) -> Block:
        count = rows.stop - rows.start
        pair = [
            part.read(rows).values.reshape(count, scales.shape[-1], -1) for part in (scales, biases)
        ]
        records = np.concatenate(pair, axis=-1).reshape(count, -1)
        return Block(_unpack(codes.read(rows).values, int(bits)), records)

    shape = (*codes.shape[:-1], columns)
    matrix = replace(codes, dtype=native, shape=shape, reader=reader, quantized_bits=int(bits))
    check_width(matrix)
    return matrix


def without_biases(matrix: Tensor, scales: Tensor, biases: Tensor | None) -> Tensor:
    """A ternary matrix has biases that only negate its scales. It is faster with scales alone."""
    native = _TERNARY.get(matrix.dtype)
    if native is None or biases is None:
        return matrix
    for rows in scales.slices():
        scale, bias = (part.read(rows).values.view("<f2") for part in (scales, biases))
        if not np.array_equal(scale, -bias):
            return matrix

    def reader(rows: slice) -> Block:
        return ternary(matrix.read(rows).values, scales.read(rows).values)

    return replace(matrix, dtype=native, reader=reader)


def dequantize(tensor: Tensor, rows: slice) -> NDArray[np.float32]:
    """Some rows of an affine matrix, for an input that is not rotated."""
    if (float_type := AFFINE_FLOATS.get(tensor.dtype)) is None:
        raise KapitsaError(f"tensor {tensor.name} is {tensor.dtype}, which cannot be changed")
    codes, records = tensor.read(rows)
    pairs = as_floats(records, float_type).reshape(-1, 2)
    weights = codes.reshape(len(pairs), -1) * pairs[:, :1] + pairs[:, 1:]
    return rotated_back(np.asarray(weights, np.float32).reshape(len(codes), -1), tensor.rotation)


def _mxfp4(codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    rows = codes.shape[:-1]
    expected = ("u32", (*rows, columns / 8), (*rows, columns / 32))
    if (codes.dtype, codes.shape, scales.shape) != expected:
        raise KapitsaError(
            f"tensor {codes.name} is not an mxfp4 matrix of {columns} columns. MLX's nvfp4 and "
            "mxfp8 are not supported: use an mxfp4 or affine checkpoint"
        )

    def reader(rows: slice) -> Block:
        return Block(nibbles(codes.read(rows).values), scales.read(rows).values)

    return replace(codes, dtype="mxfp4", shape=(*rows, columns), reader=reader, quantized_bits=4)


def _unpack(packed: Bytes, bits: int) -> Bytes:
    """A row is a little-endian stream of bits, so every `bits` bytes hold eight codes."""
    if bits == 2:
        return quarters(packed)
    runs = packed.reshape(-1, bits)
    codes = np.empty((len(runs), 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[:, byte] >> shift
        if shift + bits > 8:
            code |= runs[:, byte + 1] << (8 - shift)
        codes[:, index] = code & ((1 << bits) - 1)
    return codes.reshape(len(packed), -1)
