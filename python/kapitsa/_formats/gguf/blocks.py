"""GGUF's quantised blocks, regrouped into the native family. No code or scale is rounded."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kapitsa._formats.tensors import Block, Bytes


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


# By GGUF's type number. Q5_0 is centred on 16 and q6 on 32.
TYPES = {
    0: BlockType("F32", "f32", 0, 1, 4, Block.plain),
    1: BlockType("F16", "f16", 0, 1, 2, Block.plain),
    30: BlockType("BF16", "bf16", 0, 1, 2, Block.plain),
    2: BlockType("Q4_0", "q4", 4, 32, 18, lambda b: Block(_fields(b[:, 2:], 16, 4), b[:, :2])),
    3: BlockType(
        "Q4_1", "a4g32f16", 4, 32, 20, lambda b: Block(_fields(b[:, 4:], 16, 4), b[:, :4])
    ),
    6: BlockType("Q5_0", "q6", 5, 32, 22, lambda b: Block(_five_bits(b[:, 2:], 16), b[:, :2])),
    7: BlockType("Q5_1", "a6g32f16", 5, 32, 24, lambda b: Block(_five_bits(b[:, 4:]), b[:, :4])),
    8: BlockType("Q8_0", "q8", 8, 32, 34, lambda b: Block(b[:, 2:] ^ np.uint8(128), b[:, :2])),
    12: BlockType("Q4_K", "k4", 4, 256, 144, _q4_k),
    13: BlockType("Q5_K", "k6", 5, 256, 176, _q5_k),
    14: BlockType("Q6_K", "k6h", 6, 256, 210, _q6_k),
}

# Only so that they can be refused by name.
OTHER_TYPES = {
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
