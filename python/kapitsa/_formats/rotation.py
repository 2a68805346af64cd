"""Matrices that were published with a Hadamard transform folded into them, as ternary Bonsai's are.

Such a matrix expects its input multiplied by signs, and then transformed block by block. Codes are
kept and the decoder does that. Floats lose nothing by being rotated back, so they are.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.tensors import Block, Rotation, Tensor, as_floats
from kapitsa._formats.weight_types import FLOATS

_BLOCKS = [
    n for n in range(_core.SHORTEST_ROTATION, _core.LONGEST_ROTATION + 1) if n.bit_count() == 1
]


def rotation_of(where: str, signs: NDArray[np.number], block: int) -> Rotation:
    """`where` says whose they are."""
    if block not in _BLOCKS:
        raise KapitsaError(
            f"{where} is rotated in blocks of {block}, which is not supported: only "
            + ", ".join(map(str, _BLOCKS))
        )
    if signs.ndim != 1 or len(signs) % block or not (np.abs(signs) == 1).all():
        raise KapitsaError(f"{where} needs a sign of 1 or -1 for each column of blocks of {block}")
    return Rotation((signs / np.sqrt(block)).astype("<f4").tobytes(), block)


def check_width(tensor: Tensor) -> None:
    if tensor.rotation and (len(tensor.shape) < 2 or tensor.shape[-1] != tensor.rotation.columns):
        raise KapitsaError(
            f"tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but its "
            f"rotation is for a matrix of {tensor.rotation.columns} columns"
        )


def with_rotation(tensor: Tensor, rotation: Rotation) -> Tensor:
    """Codes that are still packed have their width checked once it is known."""
    if tensor.dtype not in FLOATS:
        return replace(tensor, rotation=rotation)
    check_width(replace(tensor, rotation=rotation))
    dtype, stored_as = ("f32", "<f4") if tensor.dtype == "f32" else ("f16", "<f2")

    def reader(rows: slice) -> Block:
        with np.errstate(over="ignore", invalid="ignore"):  # conversion refuses those by name
            weights = rotated_back(as_floats(tensor.read(rows).values, tensor.dtype), rotation)
            return Block.plain(weights.astype(stored_as).view(np.uint8))

    return replace(tensor, dtype=dtype, reader=reader)


def rotated_back(weights: NDArray[np.float32], rotation: Rotation | None) -> NDArray[np.float32]:
    """The rows that give the same products with the plain input."""
    if rotation is None:
        return weights
    squares = weights.reshape(-1, rotation.block // 32, 32)  # the transform is a Kronecker product
    transformed = _hadamard(rotation.block // 32) @ squares @ _hadamard(32)
    return transformed.reshape(weights.shape) * np.frombuffer(rotation.factors, np.float32)


def _hadamard(size: int) -> NDArray[np.float32]:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix
