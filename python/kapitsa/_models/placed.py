"""Tensors under their native names."""

import numpy as np
from numpy.typing import NDArray

from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights

Placed = dict[str, Tensor]


def under(prefix: str, placed: Placed) -> Placed:
    return {f"{prefix}.{name}": tensor for name, tensor in placed.items()}


def scaled(vector: Tensor, factor: float) -> Tensor:
    return vector if factor == 1 else vector.with_values(vector.floats() * factor)


def linear(
    weights: Weights, native: str, module: str, rows: int, columns: int, bias: bool = False
) -> Placed:
    placed = {native: weights.take(f"{module}.weight", rows, columns)}
    if bias:
        placed[f"{native}.bias"] = weights.take(f"{module}.bias", rows)
    return placed


def parted(fused: Placed, **rows: NDArray[np.intp]) -> Placed:
    """A projection and its bias, taken apart into those that have these rows."""
    return {
        name + suffix: tensor.pick(order)
        for name, order in rows.items()
        for suffix, tensor in fused.items()
    }
