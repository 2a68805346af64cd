"""Tensors in safetensors files, read a slice at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kapitsa._errors import KapitsaError, one_line
from kapitsa.formats.folder import refuse_lfs_pointer

_SLICE_VALUES = 1 << 21


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    # It teaches numpy bfloat16. That takes most of a second, which a warm load need not spend.
    import ml_dtypes  # noqa: F401

    try:
        with safe_open(file, framework="numpy") as handle:
            yield handle
    except OSError as error:
        raise KapitsaError(f"cannot read {file}: {one_line(error)}") from None
    except SafetensorError as error:
        refuse_lfs_pointer(file)
        raise KapitsaError(f"{file} is truncated or damaged: {one_line(error)}") from None


@dataclass(frozen=True)
class Tensor:
    name: str
    file: Path
    dtype: str  # as native files name it, if they have it: f32, f16, bf16
    shape: tuple[int, ...]

    def slices(self) -> list[slice]:
        """Ranges of the first dimension, of a few megabytes each. A vector is one."""
        rows = self.shape[0]
        step = rows if len(self.shape) == 1 else max(1, _SLICE_VALUES // self.shape[1])
        return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]

    def read(self, rows: slice) -> NDArray[np.uint8]:
        """Opens the file anew, because pages of an open mapping would count as our memory."""
        with _opened(self.file) as handle:
            return np.ascontiguousarray(handle.get_slice(self.name)[rows]).view(np.uint8)

    def equals(self, other: "Tensor") -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            np.array_equal(self.read(rows), other.read(rows)) for rows in self.slices()
        )


def list_tensors(files: list[Path], homes: dict[str, str]) -> dict[str, Tensor]:
    """`homes` is the index's file for each name. It decides if a tensor is in several."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        with _opened(file) as handle:
            for name in handle.keys():  # noqa: SIM118  (not a dict)
                if name in tensors and name not in homes:
                    raise KapitsaError(f"tensor {name} is in both {tensors[name].file} and {file}")
                if name not in tensors or Path(homes[name]).name == file.name:
                    view = handle.get_slice(name)
                    shape = tuple(view.get_shape())
                    tensors[name] = Tensor(name, file, view.get_dtype().lower(), shape)
    return tensors
