"""Finds the tensors of a layer's n-gram table, and of what reads it."""

import numpy as np

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.tensors import Tensor, joined_rows
from kapitsa._formats.weights import Weights
from kapitsa._models.placed import Placed
from kapitsa._models.spec import NgramTable

ON_DISK = "disk."  # before the names of tensors that are never loaded
_PIECE_ROWS = 1 << 24  # the most in one tensor of a native file


def table_pieces(weights: Weights, at: str, table: NgramTable) -> Placed:
    """By their numbers. A checkpoint has the table whole, or in shards of any height."""
    names: list[str] = []
    while weights.peek(name := f"{at}.ngram_embedding.shard_{len(names)}.weight"):
        names.append(name)
    shards = []
    for name in names or [f"{at}.ngram_embedding.weight"]:
        found = weights.peek(name)
        shards.append(weights.take(name, max(found.rows, 1) if found else 1, table.width))
    rows = sum(shard.rows for shard in shards)
    starts = enumerate(range(0, rows, _PIECE_ROWS))
    return {str(n): joined_rows(shards, at, min(at + _PIECE_ROWS, rows)) for n, at in starts}


def hash_constants(weights: Weights, at: str, table: NgramTable, blamed: Tensor) -> Placed:
    """Each number as four digits of 16 bits, the lowest first, which floats hold exactly."""
    stored = {
        "multipliers": ("layer_multipliers", table.size),
        "head_rows": ("ngram_heads_vocab_sizes", table.all_heads),
        "head_starts": ("ngram_heads_offsets", table.all_heads),
    }
    placed = {}
    for index, (native, (name, count)) in enumerate(stored.items()):
        listed = table.constants[index] if table.constants else None
        if listed is not None and (len(listed) != count or not all(0 <= n < 2**63 for n in listed)):
            raise KapitsaError(f"the n-gram table's {name} must be {count} numbers of 63 bits")
        numbers = weights.take_integers(f"{at}.{name}", count) if listed is None else listed
        digits = np.array(numbers, "<i8").view("<u2")
        placed[native] = blamed.with_values(digits.astype(np.float32))
    return placed
