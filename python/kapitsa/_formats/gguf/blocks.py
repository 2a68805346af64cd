"""GGUF's quantised blocks, regrouped into the native family. No code or scale is rounded."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kapitsa._formats.tensors import Block, Bytes, quarters, ternary

_LESS_32 = 256 - 32  # added to a byte that is then read as signed
_EVEN_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)
_IQ2_SIZES = np.array([1, 7, 8, 9, 25, 43])  # as in kIq2Levels, in csrc/base/dtype.h
_IQ2_CODES = np.zeros(256, np.uint8)  # by level, with the negative ones counted from the end
_IQ2_CODES[_IQ2_SIZES], _IQ2_CODES[-_IQ2_SIZES] = np.arange(6), 8 + np.arange(6)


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
def _grid(name: str) -> NDArray[np.int8]:
    """The weights of each entry of a type's codebook."""
    from gguf import quants  # here, because it is slow to import and few files need it

    kind = getattr(quants, name)
    kind.init_grid()
    return np.asarray(kind.grid, np.int8).reshape(kind.grid_shape)


@functools.cache
def _codebook(name: str) -> NDArray[np.uint32]:
    """For each index, four bytes: the ranks of its weights among the type's eight magnitudes."""
    ranks = np.asarray(np.searchsorted(np.unique(_grid(name)), _grid(name)), np.uint8)
    return ranks.view(np.uint32).ravel()


def _signed_entries(name: str, indices: NDArray[np.integer], signs: Bytes) -> Bytes:
    ranks = _codebook(name)[indices].view(np.uint8)
    return np.asarray(ranks | np.unpackbits(signs, axis=1, bitorder="little") << 3, np.uint8)


def _iq3_s(blocks: Bytes) -> Block:
    ninth = np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little").astype(np.uint16)
    codes = _signed_entries("IQ3_S", blocks[:, 2:66] | ninth << 8, blocks[:, 74:106])
    steps = np.asarray(2 * _fields(blocks[:, 106:], 1, 4) + 1, np.uint8)
    return Block(codes, _with_steps(blocks[:, :2], steps))


def _signs_in(words: NDArray[np.uint32]) -> Bytes:
    """A word has four sets of seven signs. An eighth makes their count even."""
    sevens = words[:, :, None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127
    return np.asarray(_EVEN_PARITY[sevens.reshape(len(words), -1)], np.uint8)


def _iq3_xxs(blocks: Bytes) -> Block:
    """Above its signs, a word has its group's step."""
    words = np.ascontiguousarray(blocks[:, 66:]).view("<u4")
    codes = _signed_entries("IQ3_XXS", blocks[:, 2:66], _signs_in(words))
    return Block(codes, _with_steps(blocks[:, :2], (2 * (words >> 28) + 1).astype(np.uint8)))


def _as_iq2(eighths: NDArray[np.integer], scale: Bytes, steps: NDArray[np.integer]) -> Block:
    """A weight is scale * (2 * step + 1) * eighths / 8, with a step for each 16 or 32."""
    codes = _IQ2_CODES[eighths.reshape(len(scale), -1)]
    odd = (2 * steps.reshape(len(scale), -1) + 1).astype(np.uint8)
    return Block(codes, _with_steps(scale, odd.repeat(16 // odd.shape[1], axis=1)))


def _iq2(name: str, indices: NDArray[np.integer], signs: Bytes) -> NDArray[np.int8]:
    negative = np.unpackbits(signs, axis=1, bitorder="little").view(np.int8)
    return np.asarray(_grid(name)[indices].reshape(negative.shape) * (1 - 2 * negative), np.int8)


def _iq2_xxs(blocks: Bytes) -> Block:
    """A group has four indices, and then a word as in IQ3_XXS."""
    groups = np.ascontiguousarray(blocks[:, 2:]).reshape(-1, 8, 8)
    words = groups.view("<u4")[:, :, 1]
    return _as_iq2(_iq2("IQ2_XXS", groups[:, :, :4], _signs_in(words)), blocks[:, :2], words >> 28)


def _iq2_xs(blocks: Bytes) -> Block:
    entries = np.ascontiguousarray(blocks[:, 2:66]).view("<u2")
    eighths = _iq2("IQ2_XS", entries & 511, _EVEN_PARITY[entries >> 9])
    return _as_iq2(eighths, blocks[:, :2], _fields(blocks[:, 66:], 1, 4))


def _iq2_s(blocks: Bytes) -> Block:
    indices = blocks[:, 2:34] | _fields(blocks[:, 66:74], 1, 2).astype(np.uint16) << 8
    eighths = _iq2("IQ2_S", indices, blocks[:, 34:66])
    return _as_iq2(eighths, blocks[:, :2], _fields(blocks[:, 74:], 1, 4))


def _iq1(low: Bytes, high: NDArray[np.integer], lowered: NDArray[np.integer]) -> NDArray[np.int8]:
    """Each entry is eight ternary weights, all shifted up or down by an eighth."""
    entries = _grid("IQ1_S")[low | high.astype(np.uint16) << 8]
    return np.asarray(8 * entries + (1 - 2 * lowered.astype(np.int8))[:, :, None], np.int8)


def _triples(words: NDArray[np.uint16]) -> NDArray[np.integer]:
    return (words[:, :, None] >> np.arange(0, 12, 3) & 7).reshape(len(words), -1)


def _iq1_s(blocks: Bytes) -> Block:
    words = np.ascontiguousarray(blocks[:, 34:]).view("<u2")
    eighths = _iq1(blocks[:, 2:34], _triples(words), (words >> 15).repeat(4, axis=1))
    return _as_iq2(eighths, blocks[:, :2], words >> 12 & 7)


def _iq1_m(blocks: Bytes) -> Block:
    """The scale is scattered over the tops of the four words that hold the steps."""
    high, words = _fields(blocks[:, 32:48], 1, 4), np.ascontiguousarray(blocks[:, 48:]).view("<u2")
    scale = (words >> 12 << np.arange(0, 16, 4)).sum(axis=1, keepdims=True).astype("<u2")
    return _as_iq2(_iq1(blocks[:, :32], high & 7, high >> 3), scale.view(np.uint8), _triples(words))


def _q2_0(blocks: Bytes) -> Block:
    return ternary(quarters(blocks[:, 2:]), blocks[:, :2])


def _q1_0(blocks: Bytes) -> Block:
    signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return ternary(signs << np.uint8(1), blocks[:, :2])


def _ptq1_0(blocks: Bytes) -> Block:
    """A byte is a fraction of 256. Each run of bytes gives its first digits in base 3, then its
    second ones, and so on."""

    def digits(run: Bytes, count: int) -> Bytes:
        shifted = run[:, None] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
        return np.asarray(shifted.astype(np.uint16) * 3 >> 8, np.uint8).reshape(len(run), -1)

    runs = [digits(blocks[:, :16], 5), digits(blocks[:, 16:24], 5), digits(blocks[:, 24:26], 4)]
    return ternary(np.concatenate(runs, axis=1), blocks[:, 26:])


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
    10: BlockType("Q2_K", "k2", 2, 256, 84, _q2_k),
    11: BlockType("Q3_K", "k4h", 3, 256, 110, _q3_k),
    19: BlockType("IQ1_S", "iq2", 1, 256, 50, _iq1_s),
    29: BlockType("IQ1_M", "iq2", 1, 256, 56, _iq1_m),
    16: BlockType("IQ2_XXS", "iq2", 2, 256, 66, _iq2_xxs),
    17: BlockType("IQ2_XS", "iq2", 2, 256, 74, _iq2_xs),
    22: BlockType("IQ2_S", "iq2", 2, 256, 82, _iq2_s),
    18: BlockType("IQ3_XXS", "iq3xxs", 3, 256, 98, _iq3_xxs),
    20: BlockType("IQ4_NL", "iq4", 4, 32, 18, _nibbles_after(2)),
    21: BlockType("IQ3_S", "iq3s", 3, 256, 110, _iq3_s),
    23: BlockType("IQ4_XS", "iq4xs", 4, 256, 136, _iq4_xs),
    39: BlockType("MXFP4", "mxfp4", 4, 32, 17, _nibbles_after(1)),
    41: BlockType("Q1_0", "q2g128", 1, 128, 18, _q1_0),
    42: BlockType("Q2_0", "q2g64", 2, 64, 18, _q2_0),
    142: BlockType("PQ2_0", "q2g128", 2, 128, 34, _q2_0),
    143: BlockType("PTQ1_0", "q2g128", 2, 128, 28, _ptq1_0),
}
Q2_0, PQ2_0 = 42, 142  # early files have the second under the number of the first

# Only so that they can be refused by name.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    43: "F8_E4M3",
}
