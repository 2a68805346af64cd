"""GGUF's quantised blocks, regrouped into the native family. No code or scale is rounded."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kapitsa._formats.tensors import Block, Bytes

_LESS_32 = 256 - 32  # added to a byte that is then read as signed
_EVEN_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


class BlockType(NamedTuple):
    name: str
    native: str
    bits: int  # 0 for floats
    weights: int
    size: int
    split: Callable[[Bytes], Block]  # from [blocks, size] to each block's codes and record


def _fields(data: Bytes, run: int, bits: int) -> Bytes:
    """For each `run` bytes, the lowest `bits` of them all, then the next `bits`, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (data.reshape(len(data), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _codes(low: Bytes, high: Bytes, offset: int = 0) -> Bytes:
    """From the low four bits of each, and the rest."""
    return np.asarray((low | high << 4) + offset, np.uint8)


def _five_bits(data: Bytes, offset: int = 0) -> Bytes:
    high = np.unpackbits(data[:, :4], axis=1, bitorder="little")
    return _codes(_fields(data[:, 4:], 16, 4), high, offset)


def _two_level_record(blocks: Bytes) -> Bytes:
    """The two halves, then eight steps and eight depths, widened from six bits to a byte."""
    steps, depths, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    late_steps = (rest & 15) | (steps >> 6 << 4)
    late_depths = (rest >> 4) | (depths >> 6 << 4)
    parts = [blocks[:, :4], steps & 63, late_steps, depths & 63, late_depths]
    return np.concatenate(parts, axis=1, dtype=np.uint8)


def _q4_k(blocks: Bytes) -> Block:
    return Block(_fields(blocks[:, 16:], 32, 4), _two_level_record(blocks))


def _q5_k(blocks: Bytes) -> Block:
    codes = _codes(_fields(blocks[:, 48:], 32, 4), _fields(blocks[:, 16:48], 32, 1))
    return Block(codes, _two_level_record(blocks))


def _q6_k(blocks: Bytes) -> Block:
    codes = _codes(_fields(blocks[:, :128], 64, 4), _fields(blocks[:, 128:192], 32, 2))
    return Block(codes, np.concatenate([blocks[:, 208:], blocks[:, 192:208]], axis=1))


def _q2_k(blocks: Bytes) -> Block:
    record = [blocks[:, 80:], blocks[:, :16] & 15, blocks[:, :16] >> 4]
    return Block(_fields(blocks[:, 16:80], 32, 2), np.concatenate(record, axis=1, dtype=np.uint8))


def _with_steps(scale: Bytes, steps: Bytes) -> Bytes:
    return np.concatenate([scale, steps], axis=1, dtype=np.uint8)


def _q3_k(blocks: Bytes) -> Block:
    codes = (_fields(blocks[:, 32:96], 32, 2) | _fields(blocks[:, :32], 32, 1) << 2) + 4
    steps = _codes(_fields(blocks[:, 96:104], 8, 4), _fields(blocks[:, 104:108], 4, 2), _LESS_32)
    return Block(np.asarray(codes, np.uint8), _with_steps(blocks[:, 108:], steps))


def _iq4_xs(blocks: Bytes) -> Block:
    steps = _codes(_fields(blocks[:, 4:8], 1, 4), _fields(blocks[:, 2:4], 1, 2), _LESS_32)
    return Block(_fields(blocks[:, 8:], 16, 4), _with_steps(blocks[:, :2], steps))


@functools.cache
def _codebook(name: str) -> NDArray[np.uint32]:
    """For each index, four bytes: the ranks of its weights among the type's eight magnitudes."""
    from gguf import quants  # here, because it is slow to import and few files need it

    kind = getattr(quants, name)
    kind.init_grid()
    ranks = np.asarray(np.searchsorted(kind.grid_map, kind.grid), np.uint8)
    return ranks.view(np.uint32).ravel()


def _signed_entries(name: str, indices: NDArray[np.integer], signs: Bytes) -> Bytes:
    ranks = _codebook(name)[indices].view(np.uint8)
    return np.asarray(ranks | np.unpackbits(signs, axis=1, bitorder="little") << 3, np.uint8)


def _iq3_s(blocks: Bytes) -> Block:
    ninth = np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little").astype(np.uint16)
    codes = _signed_entries("IQ3_S", blocks[:, 2:66] | ninth << 8, blocks[:, 74:106])
    steps = np.asarray(2 * _fields(blocks[:, 106:], 1, 4) + 1, np.uint8)
    return Block(codes, _with_steps(blocks[:, :2], steps))


def _iq3_xxs(blocks: Bytes) -> Block:
    """A word has a group's step and four sets of seven signs. An eighth makes their count even."""
    words = np.ascontiguousarray(blocks[:, 66:]).view("<u4")
    sevens = (words[:, :, None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127).reshape(-1, 32)
    codes = _signed_entries("IQ3_XXS", blocks[:, 2:66], _EVEN_PARITY[sevens])
    return Block(codes, _with_steps(blocks[:, :2], (2 * (words >> 28) + 1).astype(np.uint8)))


def _nibbles_after(record: int) -> Callable[[Bytes], Block]:
    return lambda blocks: Block(_fields(blocks[:, record:], 16, 4), blocks[:, :record])


# By GGUF's type number. Q5_0 is centred on 16 and q6 on 32; Q3_K on 4 and k4h on 8.
TYPES = {
    0: BlockType("F32", "f32", 0, 1, 4, Block.plain),
    1: BlockType("F16", "f16", 0, 1, 2, Block.plain),
    30: BlockType("BF16", "bf16", 0, 1, 2, Block.plain),
    2: BlockType("Q4_0", "q4", 4, 32, 18, _nibbles_after(2)),
    3: BlockType("Q4_1", "a4g32f16", 4, 32, 20, _nibbles_after(4)),
    6: BlockType("Q5_0", "q6", 5, 32, 22, lambda b: Block(_five_bits(b[:, 2:], 16), b[:, :2])),
    7: BlockType("Q5_1", "a6g32f16", 5, 32, 24, lambda b: Block(_five_bits(b[:, 4:]), b[:, :4])),
    8: BlockType("Q8_0", "q8", 8, 32, 34, lambda b: Block(b[:, 2:] ^ np.uint8(128), b[:, :2])),
    12: BlockType("Q4_K", "k4", 4, 256, 144, _q4_k),
    13: BlockType("Q5_K", "k6", 5, 256, 176, _q5_k),
    14: BlockType("Q6_K", "k6h", 6, 256, 210, _q6_k),
    10: BlockType("Q2_K", "k4hf", 2, 256, 84, _q2_k),
    11: BlockType("Q3_K", "k4h", 3, 256, 110, _q3_k),
    18: BlockType("IQ3_XXS", "iq3xxs", 3, 256, 98, _iq3_xxs),
    20: BlockType("IQ4_NL", "iq4", 4, 32, 18, _nibbles_after(2)),
    21: BlockType("IQ3_S", "iq3s", 3, 256, 110, _iq3_s),
    23: BlockType("IQ4_XS", "iq4xs", 4, 256, 136, _iq4_xs),
    39: BlockType("MXFP4", "mxfp4", 4, 32, 17, _nibbles_after(1)),
}

# Only so that they can be refused by name.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    19: "IQ1_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
