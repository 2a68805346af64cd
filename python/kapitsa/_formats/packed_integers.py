"""GPTQ, AWQ and compressed-tensors, in which weight = scale * (code - zero) for groups of columns.

That is the affine family, with a bias of -scale * zero.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.tensors import Block, Bytes, Tensor, nibbles
from kapitsa._formats.weight_types import affine_type

_BITS = (4, 8)
_SPANS = (128, 64, 32)  # of the affine types

Take = Callable[[str], Tensor | None]  # a tensor of the same module, by the end of its name


class _Matrix(NamedTuple):
    stored: Tensor
    rows: int
    columns: int
    bits: int
    codes: Callable[[slice], Bytes]  # unsigned, a byte each
    scales: Tensor
    zeros: Callable[[], Bytes] | None  # for each row and group; by default the middle code
    groups: Tensor | None  # of each column, where the file lists them
    transposed: bool  # the scales have a row for each group


def check_scheme(method: str, scheme: Config) -> None:
    """Refuses the variants that are not read here."""
    layout = scheme.values.get("version") if method == "awq" else None
    layout = str(scheme.values.get("checkpoint_format") or layout or method).lower()
    if layout not in (method, "gemm", "gptq_v2"):
        raise KapitsaError(f"{method} checkpoints in the {layout} layout are not supported")
    groups = (g for g in scheme.section("config_groups").values() if isinstance(g, dict))
    weights = [Config(group).section("weights") for group in groups]
    for bits in (scheme.values.get("bits"), *(each.get("num_bits") for each in weights)):
        if bits not in (None, *_BITS):
            raise KapitsaError(f"{method} at {bits} bits is not supported: only at 4 and 8")


def with_integers_unpacked(
    stored: dict[str, Tensor], method: str, scheme: Config
) -> dict[str, Tensor]:
    """Each module's tensors as one, under its weight's name."""
    left, matrices = dict(stored), {}
    whole = functools.lru_cache(2)(_read_whole)  # for those whose rows run down a column
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")

        def take(kind: str, module: str = module) -> Tensor | None:
            return left.pop(f"{module}.{kind}", None)

        if kind == "qweight" and method == "awq":
            matrices[module] = _awq(left.pop(name), take, whole)
        elif kind == "qweight":
            offset = scheme.values.get("checkpoint_format") != "gptq_v2"
            matrices[module] = _gptq(left.pop(name), take, whole, offset)
            if bias := take("bias"):  # early files have one of zeros where the model has none
                left[f"{module}.bias"] = replace(bias, spare=not bias.floats().any())
        elif kind == "weight_packed" or (kind == "weight" and tensor.dtype == "i8"):
            matrices[module] = _compressed(left.pop(name), take)
    # Codes are kept, or else rounded again, for the whole model alike.
    convert = _as_affine if all(map(_span_of, matrices.values())) else _as_floats
    return left | {f"{module}.weight": convert(matrix) for module, matrix in matrices.items()}


def _read_whole(tensor: Tensor) -> Bytes:
    return tensor.read(slice(0, tensor.rows)).values


def _unpack(words: Bytes, bits: int) -> Bytes:
    return nibbles(words) if bits == 4 else words


def _down_columns(words: Bytes, columns: slice = slice(None)) -> Bytes:
    """These columns of a matrix of 32-bit words, as rows."""
    return np.ascontiguousarray(words.view("<u4")[:, columns].T).view(np.uint8)


def _unfit(codes: Tensor, *others: Tensor | None) -> KapitsaError:
    found = ", ".join(f"{t.name} is {t.dtype} {list(t.shape)}" for t in (codes, *others) if t)
    return KapitsaError(
        f"tensor {codes.name} in {codes.file} is not a whole matrix of 4 or 8 bits: {found}"
    )


def _by_group(codes: Tensor, take: Take) -> tuple[Tensor, Tensor, int]:
    """The scales, zeros and bits of GPTQ and AWQ. Shapes are surer than the config."""
    scales, zeros = take("scales"), take("qzeros")
    if scales is None or zeros is None:
        raise _unfit(codes, scales, zeros)
    whole = all(len(t.shape) == 2 and 0 not in t.shape for t in (codes, scales, zeros))
    bits = 32 * zeros.shape[1] / scales.shape[1] if whole else 0
    if bits not in _BITS or (codes.dtype, zeros.dtype, zeros.rows) != ("i32", "i32", scales.rows):
        raise _unfit(codes, scales, zeros)
    return scales, zeros, int(bits)


def _gptq(codes: Tensor, take: Take, whole: Callable[[Tensor], Bytes], offset: bool) -> _Matrix:
    """A word holds neighbouring columns. The first version stores each zero less one."""
    scales, zeros, bits = _by_group(codes, take)
    if codes.shape[1] != scales.shape[1]:
        raise _unfit(codes, scales, zeros)

    def read_zeros() -> Bytes:
        return np.asarray(_unpack(_read_whole(zeros), bits).T + offset & (1 << bits) - 1, np.uint8)

    def read(rows: slice) -> Bytes:
        return _unpack(_down_columns(whole(codes), rows), bits)

    rows, columns = codes.shape[1], codes.rows * 32 // bits
    return _Matrix(codes, rows, columns, bits, read, scales, read_zeros, take("g_idx"), True)


def _awq(codes: Tensor, take: Take, whole: Callable[[Tensor], Bytes]) -> _Matrix:
    """A word holds neighbouring rows: the even ones, and then the odd ones."""
    scales, zeros, bits = _by_group(codes, take)
    if codes.shape[1] != zeros.shape[1]:
        raise _unfit(codes, scales, zeros)
    each = 32 // bits

    def as_rows(words: Bytes) -> Bytes:
        fields = _unpack(words, bits).reshape(len(words), -1, 2, each // 2)
        return fields.transpose(1, 3, 2, 0).reshape(-1, len(words))

    def read(rows: slice) -> Bytes:
        first = rows.start // each
        block = as_rows(whole(codes)[:, 4 * first : 4 * -(-rows.stop // each)])
        return block[rows.start - first * each : rows.stop - first * each]

    def read_zeros() -> Bytes:
        return as_rows(_read_whole(zeros))

    return _Matrix(codes, scales.shape[1], codes.rows, bits, read, scales, read_zeros, None, True)


def _compressed(codes: Tensor, take: Take) -> _Matrix:
    """Signed bytes, or words of neighbouring columns in which the middle code stands for 0."""
    scales, zeros, shape = take("weight_scale"), take("weight_zero_point"), take("weight_shape")
    for unused in ("input_scale", "input_zero_point"):  # Kapitsa rounds activations by itself
        take(unused)
    if scales is None or len(codes.shape) != 2 or 0 in codes.shape:
        raise _unfit(codes, scales)
    (rows, columns), bits = codes.shape, 8
    if codes.dtype != "i8":
        stated = shape.integers() if shape else np.empty(0)
        columns = int(stated[1]) if stated.shape == (2,) and stated[0] == rows else 0
        bits = next((b for b in _BITS if -(-columns * b // 32) == codes.shape[1]), 0)
        if codes.dtype != "i32" or not bits:
            raise _unfit(codes, scales, shape)
    packed_zeros = (-(-rows * bits // 32), *scales.shape[1:])
    if zeros and (zeros.dtype, zeros.shape) not in (("i8", scales.shape), ("i32", packed_zeros)):
        raise _unfit(codes, scales, zeros)

    def read(rows: slice) -> Bytes:
        data = codes.read(rows).values
        return data ^ np.uint8(128) if codes.dtype == "i8" else _unpack(data, bits)[:, :columns]

    def read_zeros(zeros: Tensor) -> Bytes:
        if zeros.dtype == "i8":
            return _read_whole(zeros) + np.uint8(1 << bits - 1)
        return _unpack(_down_columns(_read_whole(zeros)), bits).T[:rows]

    reader = functools.partial(read_zeros, zeros) if zeros else None
    return _Matrix(codes, rows, columns, bits, read, scales, reader, take("weight_g_idx"), False)


def _group_of_each_column(matrix: _Matrix) -> NDArray[np.int64]:
    shape = matrix.scales.shape[:: -1 if matrix.transposed else 1]
    rows, count = (*shape, 1, 1)[:2]
    if matrix.groups is not None and (groups := matrix.groups.integers()).max(initial=-1) >= 0:
        fits = groups.shape == (matrix.columns,) and groups.min() >= 0 and groups.max() < count
    else:
        size = matrix.columns // max(count, 1)
        fits, groups = size * count == matrix.columns, np.arange(matrix.columns) // max(size, 1)
    if not fits or len(shape) > 2 or 0 in shape or rows not in (1, matrix.rows):
        raise _unfit(matrix.stored, matrix.scales, matrix.groups)
    return groups


def _span_of(matrix: _Matrix) -> int:
    """The longest runs of columns that each lie in one group, or 0 if no type has such runs."""
    groups = _group_of_each_column(matrix)
    runs = (span for span in _SPANS if len(groups) % span == 0)
    return next((s for s in runs if (groups.reshape(-1, s) == groups[::s, None]).all()), 0)


def _scales_and_zeros(matrix: _Matrix, rows: slice) -> tuple[NDArray[np.float32], Bytes]:
    """For these rows, and each group."""
    scales = matrix.scales.floats().reshape(*matrix.scales.shape[:1] or (1,), -1)
    scales = scales.T if matrix.transposed else scales
    zeros = matrix.zeros() if matrix.zeros else np.full((1, 1), 1 << matrix.bits - 1, np.uint8)
    shape = (matrix.rows, scales.shape[1])
    return np.broadcast_to(scales, shape)[rows], np.broadcast_to(zeros, shape)[rows]


def _as_affine(matrix: _Matrix) -> Tensor:
    """A bias is exact in its scale's own type if the zero is a power of two, and else in f32."""
    span = _span_of(matrix)
    symmetric = matrix.zeros is None or bool((matrix.zeros() == 1 << matrix.bits - 1).all())
    float_type = matrix.scales.dtype if symmetric else "f32"
    if (native := affine_type(matrix.bits, span, float_type)) is None:
        raise _unfit(matrix.stored, matrix.scales)

    def reader(rows: slice) -> Block:
        groups = _group_of_each_column(matrix)[::span]
        scales, zeros = (each[:, groups] for each in _scales_and_zeros(matrix, rows))
        with np.errstate(all="ignore"):  # conversion refuses what is not finite, by name
            pairs = np.stack([scales, -scales * zeros], axis=-1).reshape(len(scales), -1)
            if float_type == "bf16":
                pairs = (pairs.view("<u4") >> 16).astype("<u2")
            records = pairs.astype("<f2") if float_type == "f16" else pairs
        return Block(np.ascontiguousarray(matrix.codes(rows)), records.view(np.uint8))

    shape = (matrix.rows, matrix.columns)
    return replace(
        matrix.stored, dtype=native, shape=shape, reader=reader, quantized_bits=matrix.bits
    )


def _as_floats(matrix: _Matrix) -> Tensor:
    def reader(rows: slice) -> Block:
        groups = _group_of_each_column(matrix)
        scales, zeros = (each[:, groups] for each in _scales_and_zeros(matrix, rows))
        with np.errstate(all="ignore"):
            weights = scales * (matrix.codes(rows).astype(np.float32) - zeros)
        return Block.plain(np.ascontiguousarray(weights).view(np.uint8))

    return replace(matrix.stored, dtype="f32", shape=(matrix.rows, matrix.columns), reader=reader)
