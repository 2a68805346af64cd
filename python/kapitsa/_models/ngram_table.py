"""Finds the tensors of a layer's n-gram table, and the constants of its hashes."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice
from typing import NamedTuple

import numpy as np

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.tensors import InFile, Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models.placed import Placed
from kapitsa._models.spec import NgramTable, Spec

_ONE_TABLE = "model.ngram_embedding"  # in GGUF
_SHARD_NAMES = ("shard_{}", "shards.{}", "{}")  # in the original, and in MLX's two layouts


class Shard(NamedTuple):
    """Some rows of a table, as they were published."""

    planes: list[Tensor]  # the weights or codes, and then any scales and biases
    factor: float


def take_tables(spec: Spec, weights: Weights) -> dict[str, list[Shard]]:
    """By native name."""
    return {
        f"layers.{index}.ngram.table": _shards(weights, f"model.layers.{index}", layer.ngrams)
        for index, layer in enumerate(spec.layers)
        if layer.ngrams
    }


def _shards(weights: Weights, layer: str, table: NgramTable) -> list[Shard]:
    """A checkpoint has the table whole, or in shards of any height."""
    at = _ONE_TABLE if table.constants else f"{layer}.ple.ple_embedding.ngram_embedding"
    modules: list[str] = []
    for name in _SHARD_NAMES:
        while weights.peek(f"{(module := f'{at}.{name.format(len(modules))}')}.weight"):
            modules.append(module)
    scale = f"{at}.scale"
    factor = float(weights.take(scale, 1).floats()[0]) if weights.peek(scale) else 1.0
    shards = []
    for module in modules or [at]:
        found = (weights.peek(f"{module}.{kind}") for kind in ("weight", "scales", "biases"))
        planes = [plane for plane in found if plane]
        whole = weights.take(f"{module}.weight", planes[0].rows or 1 if planes else 1, table.width)
        if whole.rotation or (whole.quantized_bits and not isinstance(planes[0].reader, InFile)):
            raise KapitsaError(f"tensor {whole.name} is quantised as no n-gram table may be")
        shards.append(Shard(planes, factor))
    return shards


def hash_constants(weights: Weights, at: str, table: NgramTable, blamed: Tensor) -> Placed:
    """Each number as four digits of 16 bits, the lowest first, which floats hold exactly."""
    stored = {
        "multipliers": ("layer_multipliers", table.size),
        "head_rows": ("ngram_heads_vocab_sizes", table.all_heads),
        "head_starts": ("ngram_heads_offsets", table.all_heads),
    }
    constants = table.constants
    if not constants and not any(weights.peek(f"{at}.{name}") for name, _ in stored.values()):
        constants = _derived_constants(table)
    placed = {}
    for index, (native, (name, size)) in enumerate(stored.items()):
        listed = constants[index] if constants else None
        if listed is not None and (len(listed) != size or not all(0 <= n < 2**63 for n in listed)):
            raise KapitsaError(f"the n-gram table's {name} must be {size} numbers of 63 bits")
        numbers = weights.take_integers(f"{at}.{name}", size) if listed is None else listed
        digits = np.array(numbers, "<i8").view("<u2")
        placed[native] = blamed.with_values(digits.astype(np.float32))
    return placed


def _derived_constants(table: NgramTable) -> tuple[tuple[int, ...], ...]:
    """As training made them. The heads of all tables have successive primes for their sizes, and
    the multipliers are odd and too small for a token's product to overflow."""
    odd_numbers = (2**63 - 1) // table.vocabulary // 2
    draws = islice(_splitmix64(table.seed + 10007 * table.number), 1, 1 + table.size)
    primes = (n for n in count(table.least_rows) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    first = table.number * table.all_heads
    sizes = tuple(islice(primes, first, first + table.all_heads))
    return tuple(2 * (n % odd_numbers) + 1 for n in draws), sizes, (0, *accumulate(sizes[:-1]))


def _splitmix64(state: int) -> Iterator[int]:
    while True:
        value = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            value = (value ^ value >> shift) * factor % 2**64
        yield value
