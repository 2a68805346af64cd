"""Writes a checkpoint as a native file, a slice at a time."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from kapitsa import _core
from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.token_bytes import token_bytes
from kapitsa._formats.settings import Settings
from kapitsa._formats.tensors import Tensor
from kapitsa._models.checkpoint import Checkpoint

# Part of every fingerprint. Raise it whenever the same checkpoint would give another file.
CONVERTER_VERSION = 4

_MOST_WORKERS = 8  # each holds a slice, and the disk is the limit before this
# Tiny matrices whose errors would tip a choice of expert, or pile up in the recurrent state.
_NEVER_QUANTIZED = (
    ".router",
    ".shared_gate",
    ".delta.time",
    ".delta.strength",
    "confidence",
    ".feature_up",
)
# A drafter's read-out is small, and its errors reorder the children directly.
_AT_LEAST_8_BITS = ("selector.", "markov.", "lattice.")


def _native_type(name: str, tensor: Tensor, quantize: str) -> str:
    if len(tensor.shape) == 1:
        return "f32"
    if quantize == "none" or name.endswith(_NEVER_QUANTIZED):
        return tensor.requantize or tensor.dtype
    return "q8" if name.startswith(_AT_LEAST_8_BITS) else quantize


def weight_bytes(checkpoint: Checkpoint, quantize: str) -> int:
    """What NativeFile.weight_bytes will be."""
    return sum(4 * len(values) for values in checkpoint.spec.constants().values()) + sum(
        _core.tensor_bytes(_native_type(name, tensor, quantize), tensor.rows, tensor.shape[-1])
        for name, tensor in checkpoint.tensors.items()
    )


def convert(checkpoint: Checkpoint, out: Path, settings: Settings, label: str) -> None:
    writer = _core.NativeWriter(os.fsencode(out))
    writer.add_bytes("spec", checkpoint.spec.to_text().encode())
    writer.add_bytes("settings", settings.to_json())
    writer.add_bytes("end_tokens", np.array(settings.end_tokens, "<i4").tobytes())  # for C++ hosts
    for name, data in checkpoint.entries.items():
        writer.add_bytes(name, data)
    if checkpoint.tokenizer is not None:
        writer.add_bytes("tokenizer", zlib.compress(checkpoint.tokenizer.to_str().encode()))
        writer.add_bytes(
            "start_tokens", np.array(checkpoint.tokenizer.encode("").ids[:1], "<i4").tobytes()
        )
        writer.add_vocabulary(token_bytes(checkpoint.tokenizer))
    for name, values in checkpoint.spec.constants().items():
        number = writer.add_tensor(name, "f32", 1, len(values))
        writer.write_rows(number, 0, "f32", np.array(values, np.float32).view(np.uint8))
    _write_tensors(writer, checkpoint.tensors, settings.quantize, label)
    writer.finish()


def _write_tensors(
    writer: _core.NativeWriter, tensors: dict[str, Tensor], quantize: str, label: str
) -> None:
    pieces = []
    for name, tensor in tensors.items():
        dtype = _native_type(name, tensor, quantize)
        number = writer.add_tensor(name, dtype, tensor.rows, tensor.shape[-1])
        pieces += [(number, tensor, rows) for rows in tensor.slices()]

    def write(piece: tuple[int, Tensor, slice]) -> None:
        number, tensor, rows = piece
        values, records = tensor.read(rows)
        try:
            if tensor.quantized_bits:
                writer.write_codes(number, rows.start, values, records)
            else:
                writer.write_rows(number, rows.start, tensor.dtype, values)
        except KapitsaError as error:
            raise KapitsaError(f"cannot convert tensor {tensor.name}: {error}") from None

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    pool = ThreadPoolExecutor(min(_core.usable_cores("/"), _MOST_WORKERS))
    try:
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
            task = progress.add_task(f"Converting {label}", total=len(pieces))
            for _ in pool.map(write, pieces):
                progress.advance(task)
    finally:
        pool.shutdown(cancel_futures=True)
