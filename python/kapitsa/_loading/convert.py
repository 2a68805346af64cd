"""Writes a checkpoint as a native file, a slice at a time."""

import contextlib
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kapitsa import _core
from kapitsa._base.errors import KapitsaError
from kapitsa._base.progress import task_bar
from kapitsa._chat.prompt.token_bytes import token_bytes
from kapitsa._formats.settings import Settings
from kapitsa._formats.tensors import Tensor
from kapitsa._loading.calibration import calibrate
from kapitsa._loading.disk_table import write_table
from kapitsa._loading.precision import CALIBRATED, ROTATION, ROTATION_BLOCK, native_types
from kapitsa._models.checkpoint import Checkpoint

# Part of every fingerprint. Raise it whenever the same checkpoint would give another file.
CONVERTER_VERSION = 9

_MOST_WORKERS = 8  # each holds a slice, and the disk is the limit before this


def convert(
    checkpoint: Checkpoint,
    out: Path,
    settings: Settings,
    label: str,
    own_text: str = "",
    alone: bool = False,
) -> None:
    """`own_text` joins the text on which q4 is calibrated. A file that is to stand `alone` gets a
    copy of any n-gram table, and another points into the checkpoint."""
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
        _write_vector(writer, name, values)
    types = native_types(checkpoint, settings.quantize)
    with task_bar(f"Converting {label}") as progress:
        _write_tensors(writer, checkpoint.tensors, types, progress)
    for name, shards in checkpoint.tables.items():
        copying = task_bar(f"Copying the n-gram table of {label}")
        with copying if alone else contextlib.nullcontext(lambda _: None) as progress:
            write_table(writer, name, shards, alone, progress)
    if CALIBRATED in types.values():
        with task_bar(f"Calibrating {label}") as progress:
            calibrate(writer, checkpoint, types, own_text, progress)
    writer.finish()


def _write_vector(writer: _core.NativeWriter, name: str, values: ArrayLike) -> None:
    floats = np.array(values, np.float32)
    writer.write_rows(
        writer.add_tensor(name, "f32", 1, len(floats)), 0, "f32", floats.view(np.uint8)
    )


def _write_tensors(
    writer: _core.NativeWriter,
    tensors: dict[str, Tensor],
    types: dict[str, str],
    progress: Callable[[float], None],
) -> None:
    """Those that are to be calibrated only get their places."""
    pieces = []
    for name, tensor in tensors.items():
        number = writer.add_tensor(name, types[name], tensor.rows, tensor.shape[-1])
        if types[name] == CALIBRATED:
            writer.add_tensor(name + ROTATION, "f32", 1, tensor.shape[-1])
        else:
            pieces += [(number, tensor, rows) for rows in tensor.slices()]
        if rotation := tensor.rotation:
            _write_vector(writer, name + ROTATION, np.frombuffer(rotation.factors, "<f4"))
            _write_vector(writer, name + ROTATION_BLOCK, [rotation.block])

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

    pool = ThreadPoolExecutor(min(_core.usable_cores("/"), _MOST_WORKERS))
    try:
        for done, _ in enumerate(pool.map(write, pieces), 1):
            progress(done / len(pieces))
    finally:
        pool.shutdown(cancel_futures=True)
