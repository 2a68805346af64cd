"""Lists the tensors in safetensors files."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._formats.folder import refuse_lfs_pointer
from kapitsa._formats.tensors import InFile, Opener, Tensor, open_local, truncated

_LARGEST_HEADER = 100_000_000  # the format's own limit


def list_tensors(files: list[Path], homes: dict[str, str]) -> dict[str, Tensor]:
    """`homes` is the index's file for each name. It decides if a tensor is in several."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        for tensor in _tensors_in(file):
            name = tensor.name
            if name in tensors and name not in homes:
                raise KapitsaError(f"tensor {name} is in both {tensors[name].file} and {file}")
            if name not in tensors or Path(homes[name]).name == file.name:
                tensors[name] = tensor
    return tensors


def _tensors_in(file: Path) -> list[Tensor]:
    """The library judges the file. It does not tell offsets, so those come from the header."""
    try:
        try:
            with safe_open(file, framework="numpy"):
                start, header = read_header(file)
        except SafetensorError as error:
            refuse_lfs_pointer(file)
            if (name := _first_cut_tensor(file)) is not None:
                raise truncated(name, file) from None
            raise KapitsaError(f"{file} is truncated or damaged: {one_line(error)}") from None
    except OSError as error:
        raise KapitsaError(f"cannot read {file}: {one_line(error)}") from None

    tensors = []
    for name, entry in header.items():
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        row_bytes = (end - begin) // max(1, math.prod(shape[:-1]))
        dtype = entry["dtype"].lower()
        reader = InFile(name, file, start + begin, row_bytes, dtype)
        tensors.append(Tensor(name, file, dtype, shape, reader))
    return tensors


def read_header(file: Path, opener: Opener = open_local) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the entry of each tensor."""
    with opener(file) as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(size, _LARGEST_HEADER)))
    header.pop("__metadata__", None)
    return 8 + size, header


def _first_cut_tensor(file: Path) -> str | None:
    try:
        start, header = read_header(file)
        ends = sorted((start + entry["data_offsets"][1], name) for name, entry in header.items())
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None  # the header itself is damaged
    size = file.stat().st_size
    return next((name for end, name in ends if end > size), None)
