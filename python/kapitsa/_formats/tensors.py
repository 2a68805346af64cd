"""Tensors of any checkpoint format, as rows that can be read a slice at a time.

Quantised rows are moved whole, so regrouping a tensor never touches its codes.
"""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.weight_types import FLOATS

Bytes = NDArray[np.uint8]
Opener = Callable[[Path], io.BufferedReader]  # of a file here, or of one that is yet to be fetched

_SLICE_VALUES = 1 << 21
_LONG_RUN = 32  # of rows, which pay for a read of their own


class Block(NamedTuple):
    """Some rows, as NativeWriter takes them."""

    values: Bytes  # the floats' bytes, or an unsigned byte for each code
    records: Bytes  # of scales; no columns for floats

    @classmethod
    def plain(cls, values: Bytes) -> "Block":
        return cls(values, values[:, :0])

    @classmethod
    def join(cls, blocks: Sequence["Block"]) -> "Block":
        return (
            blocks[0] if len(blocks) == 1 else cls(*map(np.concatenate, zip(*blocks, strict=True)))
        )


class Rotation(NamedTuple):
    """What a matrix expects done to its input, as in csrc/backend/views.h."""

    factors: bytes  # an f32 for each column
    block: int

    @property
    def columns(self) -> int:
        return len(self.factors) // 4


@dataclass(frozen=True)
class Tensor:
    """Its rows run over all dimensions but the last."""

    name: str
    file: Path
    dtype: str  # the native type that holds it without loss, if there is one
    shape: tuple[int, ...]
    reader: Callable[[slice], Block]
    quantized_bits: int = 0  # of the codes as they were published
    requantize: str = ""  # for floats that were worked out from codes: the type to round them to
    spare: bool = False  # the model may have no place for it
    rotation: Rotation | None = None  # only for codes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def slices(self) -> list[slice]:
        """Ranges of rows, of a few megabytes each."""
        step = max(1, _SLICE_VALUES // self.shape[-1])
        return [slice(first, min(first + step, self.rows)) for first in range(0, self.rows, step)]

    def read(self, rows: slice) -> Block:
        return self.reader(rows)

    def equals(self, other: "Tensor") -> bool:
        alike = (self.dtype, self.shape, self.rotation) == (
            other.dtype,
            other.shape,
            other.rotation,
        )
        return alike and all(
            all(map(np.array_equal, self.read(rows), other.read(rows))) for rows in self.slices()
        )

    def floats(self) -> NDArray[np.float32]:
        """All of a small tensor."""
        if self.dtype not in FLOATS:
            raise KapitsaError(
                f"tensor {self.name} is {self.dtype}, not one of {', '.join(FLOATS)}"
            )
        return as_floats(self.read(slice(0, self.rows)).values, self.dtype).reshape(self.shape)

    def integers(self) -> NDArray[np.int64]:
        """All of a small tensor."""
        if self.dtype not in ("i32", "i64"):
            raise KapitsaError(f"tensor {self.name} is {self.dtype}, not one of i32, i64")
        values = self.read(slice(0, self.rows)).values.view("<i4" if self.dtype == "i32" else "<i8")
        return values.astype(np.int64).reshape(self.shape)

    def with_values(self, values: NDArray[np.floating]) -> "Tensor":
        """A vector that was computed from this tensor, and that errors still blame on it."""
        data = np.ascontiguousarray(values, "<f4").reshape(1, -1).view(np.uint8)
        return Tensor(self.name, self.file, "f32", (values.size,), lambda _: Block.plain(data))

    def pick(self, order: NDArray[np.intp]) -> "Tensor":
        """These rows of a matrix, or these values of a vector, in this order."""
        order = order.ravel()
        if len(self.shape) == 1:
            return self.with_values(self.floats()[order])

        def reader(rows: slice) -> Block:
            wanted = order[rows]
            first, end = int(wanted.min()), int(wanted.max()) + 1
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
            if len(wanted) >= _LONG_RUN * len(runs):
                return Block.join([self.read(slice(int(r[0]), int(r[-1]) + 1)) for r in runs])
            block = self.read(slice(first, end))
            return Block(block.values[wanted - first], block.records[wanted - first])

        return replace(self, shape=(len(order), self.shape[-1]), reader=reader)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Matrices of one shape, one after another."""
    _check_alike(parts)
    height = parts[0].rows

    def reader(rows: slice) -> Block:
        starts = range(rows.start - rows.start % height, rows.stop, height)
        return Block.join(
            [
                parts[at // height].read(
                    slice(max(rows.start - at, 0), min(rows.stop - at, height))
                )
                for at in starts
            ]
        )

    return replace(parts[0], shape=(len(parts), *parts[0].shape), reader=reader)


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Two matrices of one shape, whose rows are whole spans of their type."""
    _check_alike([left, right])

    def reader(rows: slice) -> Block:
        return Block(*map(np.hstack, zip(left.read(rows), right.read(rows), strict=True)))

    return replace(left, shape=(left.rows, 2 * left.shape[-1]), reader=reader)


def _check_alike(parts: Sequence[Tensor]) -> None:
    for part in parts:
        if part.dtype != parts[0].dtype:
            raise KapitsaError(
                f"tensor {part.name} is {part.dtype}, but {parts[0].name} is {parts[0].dtype}"
            )
        if part.rotation != parts[0].rotation:
            raise KapitsaError(f"tensors {part.name} and {parts[0].name} are rotated differently")


def as_floats(data: Bytes, dtype: str) -> NDArray[np.float32]:
    """A copy, in single precision."""
    if dtype == "bf16":
        data = (data.view("<u2").astype("<u4") << 16).view(np.uint8)
    return data.view("<f2" if dtype == "f16" else "<f4").astype(np.float32)


def nibbles(packed: Bytes) -> Bytes:
    """Two neighbouring codes from each byte, the low one first."""
    wide = packed.astype("<u2")
    return np.asarray((wide | wide << 4) & 0x0F0F, "<u2").view(np.uint8)


def quarters(packed: Bytes) -> Bytes:
    """Four neighbouring codes from each byte, the lowest first."""
    wide = packed.astype("<u4")
    wide |= wide << 12
    return np.asarray((wide | wide << 6) & 0x03030303, "<u4").view(np.uint8)


def ternary(codes: Bytes, scales: Bytes) -> Block:
    """From weights of (code - 1) * an f16 scale. Ours centre on 2, so both are mirrored."""
    return Block(codes ^ np.uint8(3), (scales.view("<u2") ^ np.uint16(0x8000)).view(np.uint8))


def open_local(file: Path) -> io.BufferedReader:
    return file.open("rb")


@dataclass(frozen=True)
class InFile:
    """A tensor's reader that also tells where its rows lie, and as what."""

    name: str
    file: Path
    offset: int
    row_bytes: int
    type: str  # as the file's format calls it, in lower case
    decode: Callable[[Bytes], Block] = Block.plain
    opener: Opener = open_local
    factor: float = 1  # on all of its values, which `decode` applies

    def __call__(self, rows: slice) -> Block:
        return self.decode(self.stored(rows))

    def stored(self, rows: slice) -> Bytes:
        """Does not map the file, because pages of a mapping would count as our memory."""
        data = np.empty((rows.stop - rows.start, self.row_bytes), np.uint8)
        try:
            with self.opener(self.file) as stream:
                stream.seek(self.offset + rows.start * self.row_bytes)
                if stream.readinto(data.data) != data.size:
                    raise truncated(self.name, self.file)
        except OSError as error:
            raise KapitsaError(f"cannot read {self.file}: {error.strerror}") from None
        return data


def truncated(name: str, file: Path) -> KapitsaError:
    return KapitsaError(f"{file} is truncated: it ends before tensor {name} does")
