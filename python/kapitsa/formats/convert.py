"""From a model folder to a native file."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from kapitsa import _core
from kapitsa._errors import KapitsaError, one_line
from kapitsa.formats.folder import INDEX, read_json, read_text, weight_files
from kapitsa.formats.settings import read_settings
from kapitsa.formats.tensors import Tensor, list_tensors
from kapitsa.models import map_model
from kapitsa.models.mapping import ModelMapping
from kapitsa.text.token_bytes import token_bytes

# Part of every fingerprint. Raise it whenever the same checkpoint would give another file.
CONVERTER_VERSION = 1

_FLOATS = ("f32", "f16", "bf16")
_MOST_WORKERS = 8  # each holds a slice, and the disk is the limit before this


def convert(folder: Path, out: Path, quantize: str, fingerprint: str, label: str) -> None:
    mapping = map_model(read_json(folder / "config.json"))
    files = weight_files(folder)
    homes = read_json(folder / INDEX).get("weight_map", {}) if len(files) > 1 else {}
    tensors = _match(mapping, list_tensors(files, homes), folder)
    tokenizer = _read_tokenizer(folder)

    writer = _core.NativeWriter(os.fsencode(out))
    writer.add_bytes("spec", mapping.spec.to_text().encode())
    writer.add_bytes("settings", read_settings(folder, tokenizer, fingerprint, quantize).to_json())
    if tokenizer is not None:
        writer.add_bytes("tokenizer", zlib.compress(tokenizer.to_str().encode()))
        writer.add_vocabulary(token_bytes(tokenizer))
    for name, values in mapping.constants.items():
        number = writer.add_tensor(name, "f32", 1, len(values))
        writer.write_rows(number, 0, "f32", values.astype(np.float32).view(np.uint8))
    _write_tensors(writer, tensors, quantize, label)
    writer.finish()


def _match(mapping: ModelMapping, found: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """The checkpoint's tensor for each native name. Every one must fit, and none may be left."""
    left: dict[str, Tensor] = {}
    for name, tensor in found.items():
        if (first := left.setdefault(mapping.usual_name(name), tensor)) is not tensor:
            raise KapitsaError(f"{folder} has one tensor under two names: {first.name} and {name}")

    expected = dict(mapping.tensors)
    head, embedding = expected["head"].name, expected["embedding"].name
    # A tied pair may be saved under either name or both. If the two differ, they are not tied.
    if mapping.tied and head in left and embedding not in left:
        left[embedding] = left.pop(head)
    if mapping.tied and head not in left:
        del expected["head"]

    matched = {}
    for native, (name, shape) in expected.items():
        if name not in left:
            raise KapitsaError(f"tensor {name} is missing from {folder}")
        tensor = matched[native] = left.pop(name)
        if tensor.dtype not in _FLOATS:
            raise KapitsaError(f"tensor {name} is {tensor.dtype}, not one of {', '.join(_FLOATS)}")
        if tensor.shape != shape:
            raise KapitsaError(
                f"tensor {name} in {tensor.file} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
    for name, tensor in left.items():
        if not mapping.is_spare(name):
            raise KapitsaError(f"tensor {name} in {tensor.file} has no place under config.json")
    if mapping.tied and "head" in matched and matched["head"].equals(matched["embedding"]):
        del matched["head"]
    return matched


def _read_tokenizer(folder: Path) -> tokenizers.Tokenizer | None:
    path = folder / "tokenizer.json"
    if (text := read_text(path)) is None:
        return None
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # it raises nothing more specific
        raise KapitsaError(f"{path} is damaged: {one_line(error)}") from None
    tokenizer.no_truncation()  # left over from training, these would alter prompts in silence
    tokenizer.no_padding()
    return tokenizer


def _write_tensors(
    writer: _core.NativeWriter, tensors: dict[str, Tensor], quantize: str, label: str
) -> None:
    pieces = []
    for name, tensor in tensors.items():
        if len(tensor.shape) == 1:
            number = writer.add_tensor(name, "f32", 1, tensor.shape[0])
        else:
            dtype = tensor.dtype if quantize == "none" else quantize
            number = writer.add_tensor(name, dtype, tensor.shape[0], tensor.shape[1])
        pieces += [(number, tensor, rows) for rows in tensor.slices()]

    def write(piece: tuple[int, Tensor, slice]) -> None:
        number, tensor, rows = piece
        data = tensor.read(rows)
        try:
            writer.write_rows(number, rows.start, tensor.dtype, data)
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
