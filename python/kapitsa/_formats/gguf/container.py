"""Reads a GGUF file's metadata and lists its tensors.

The gguf package makes several arrays for each token of a vocabulary, which for a large one takes
many seconds and more memory than a small model. The tests hold this reader to it.
"""

import io
import math
import re
import struct
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.folder import refuse_lfs_pointer
from kapitsa._formats.gguf.blocks import OTHER_TYPES, PQ2_0, Q2_0, TYPES, BlockType
from kapitsa._formats.tensors import Block, Bytes, InFile, Opener, Tensor, open_local, truncated

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_Entry = tuple[str, tuple[int, ...], int, int]  # a tensor's name, sizes, type and offset


def part_names(name: str) -> list[str]:
    """All the files of a model, given any one of them."""
    if (match := PART.search(name)) is None:
        return [name]
    return [PART.sub(f"-{n + 1:05}-of-{match[2]}", name) for n in range(max(1, int(match[2])))]


def part_files(path: Path) -> list[Path]:
    files = [path.with_name(name) for name in part_names(path.name)]
    for file in files:
        if not file.is_file():
            raise KapitsaError(f"the shard {file} is missing")
    return files


def read_container(path: Path) -> tuple[Config, dict[str, Tensor]]:
    return read_parts(part_files(path), _open_part)


def _open_part(file: Path) -> io.BufferedReader:
    refuse_lfs_pointer(file)
    return open_local(file)


def read_parts(files: list[Path], opener: Opener) -> tuple[Config, dict[str, Tensor]]:
    metadata: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            with opener(file) as stream:
                values, listed = _Header(stream, file, opener).read()
        except OSError as error:
            raise KapitsaError(f"cannot read {file}: {error.strerror}") from None
        metadata = values | metadata
        for tensor in listed:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise KapitsaError(f"tensor {tensor.name} is in {file} twice")
    return Config(metadata, files[0].name), tensors


class _Header:
    """No count in the file is believed beyond the bytes that are left."""

    def __init__(self, stream: BinaryIO, file: Path, opener: Opener) -> None:
        self._stream = stream
        self._file = file
        self._opener = opener
        self._size = self._left = stream.seek(0, io.SEEK_END)
        stream.seek(0)

    def read(self) -> tuple[dict[str, Any], list[Tensor]]:
        if self._size < 4 or self._bytes(4) != b"GGUF":
            raise KapitsaError(f"{self._file} is not a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise KapitsaError(f"{self._file} has GGUF version {version}; Kapitsa reads 2 and 3")
        tensor_count, value_count = self._numbers("Q", 2)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(value_count)}
        entries = [
            (
                self._string(),
                self._numbers("Q", self._number("I")),
                self._number("I"),
                self._number("Q"),
            )
            for _ in range(tensor_count)
        ]
        alignment = Config(metadata, self._file.name).size("general.alignment", 32)
        start = -(-(self._size - self._left) // alignment) * alignment
        meant = {Q2_0: PQ2_0} if _is_early_q2_0(entries, self._size - start, alignment) else {}
        tensors = [
            self._tensor(name, sizes[::-1], meant.get(kind, kind), start + offset)
            for name, sizes, kind, offset in entries
        ]
        return metadata, tensors

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, offset: int) -> Tensor:
        if (kind := TYPES.get(number)) is None:
            raise KapitsaError(
                f"tensor {name} in {self._file} is {OTHER_TYPES.get(number, f'of type {number}')}, "
                "which is not supported: Kapitsa reads "
                + ", ".join(sorted(known.name for known in TYPES.values()))
            )
        if not shape or 0 in shape or shape[-1] % kind.weights:
            raise KapitsaError(
                f"tensor {name} in {self._file} has shape {list(shape)}, "
                f"which is impossible for {kind.name}"
            )
        row_bytes = shape[-1] // kind.weights * kind.size
        if offset + math.prod(shape[:-1]) * row_bytes > self._size:
            raise truncated(name, self._file)
        decode, type_name = partial(_decode, kind), kind.name.lower()
        reader = InFile(name, self._file, offset, row_bytes, type_name, decode, self._opener)
        return Tensor(name, self._file, kind.native, shape, reader, kind.bits)

    def _bytes(self, count: int) -> bytes:
        if count > self._left or len(data := self._stream.read(count)) < count:
            raise KapitsaError(f"{self._file} is truncated or damaged: it ends inside its header")
        self._left -= count
        return data

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self._number(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY or depth > 4:
            raise KapitsaError(f"{self._file} is damaged: its metadata has a value of type {kind}")
        item, count = self._number("I"), self._number("Q")
        if item in _SCALARS:
            return list(self._numbers(_SCALARS[item], count))
        return [self._value(item, depth + 1) for _ in range(count)]


def _is_early_q2_0(entries: list[_Entry], end: int, alignment: int) -> bool:
    """Whether each such tensor has just the room for groups of 128, and some too little for 64."""
    rooms = {low: high - low for low, high in pairwise(sorted({e[3] for e in entries} | {end}))}
    usual, early = TYPES[Q2_0], TYPES[PQ2_0]
    own = [(math.prod(sizes), rooms.get(at, 0)) for _, sizes, kind, at in entries if kind == Q2_0]
    return any(room < count // usual.weights * usual.size for count, room in own) and all(
        0 <= room - count // early.weights * early.size < alignment for count, room in own
    )


def _decode(kind: BlockType, data: Bytes) -> Block:
    values, records = kind.split(data.reshape(-1, kind.size))
    return Block(
        values.reshape(len(data), -1), records.reshape(len(data), records.size // len(data))
    )
