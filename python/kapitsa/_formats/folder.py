"""The files of a model folder in the Hugging Face layout."""

import hashlib
import json
import re
import stat
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._base.text_input import decode

INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TEKKEN = "tekken.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    TEKKEN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    INDEX,
)
ADAPTER_CONFIG = "adapter_config.json"
# The parts of a multimodal model that see or hear.
NOT_TEXT = re.compile(
    r"(^|\.)(visual|multi_modal_projector|vision_embedder|(vision|audio)_tower"
    r"|embed_(vision|audio))\."
)
_ROTATIONS = "hadamard_packing.json"
_SHARD = re.compile(r"model-(\d+)-of-(\d{1,6})\.safetensors")
_FROM_PICKLE = (
    'python -c "import torch, safetensors.torch as s; '
    "t = torch.load('pytorch_model.bin', 'cpu', weights_only=True); "
    "s.save_file({k: t[k].contiguous().clone() for k in t}, 'model.safetensors')\""
)
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise KapitsaError(f"{path} is a Git LFS pointer: run `git lfs pull`") from None


def read_text(path: Path) -> str | None:
    """The file's text, or None if there is no such file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device might never end
            raise KapitsaError(f"{path} is not a plain file")
        refuse_lfs_pointer(path)
        return decode(path.read_bytes(), str(path))
    except FileNotFoundError:
        if path.is_symlink():  # as in a snapshot that was copied out of the hub's cache
            raise KapitsaError(f"{path} is a link to a file that is missing") from None
        return None
    except OSError as error:
        raise KapitsaError(f"cannot read {path}: {one_line(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty one if there is no such file."""
    text = read_text(path)
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KapitsaError(f"{path} is not valid JSON: {one_line(error)}") from None
    if not isinstance(value, dict):
        raise KapitsaError(f"{path} must hold a JSON object")
    return value


def choose_weights(
    where: str, names: Collection[str], index: Callable[[], Path], on_hub: bool = False
) -> list[str]:
    """Which of these files are the weights. Any other is a stray, however it is named.

    As in transformers, a single model.safetensors wins over an index, since saving one leaves the
    other behind.
    """
    if _ROTATIONS in names:
        raise KapitsaError(f"{where} has {_ROTATIONS}: rotated weights are not supported")
    if "model.safetensors" in names:
        return ["model.safetensors"]
    counts = {match[2] for name in names if (match := _SHARD.fullmatch(name))}
    if INDEX in names:
        shards = _indexed_shards(index())
        # Some converters copy the original's index beside shards of their own.
        if len(counts) != 1 or any(f"-of-{min(counts)}." in n or n in names for n in shards):
            return shards
    if len(counts) == 1:
        count = counts.pop()
        return [f"model-{n + 1:0{len(count)}}-of-{count}.safetensors" for n in range(int(count))]
    others = model_safetensors(names)
    if len(others) == 1:
        return others
    if others:
        raise KapitsaError(f"{where} has no {INDEX} to choose among {', '.join(others[:4])}")
    foreign = sorted(name for name in names if name.endswith((".bin", ".pth", ".pt")))
    hint = f"; {foreign[0]} is in a format that Kapitsa does not read" if foreign else ""
    if "pytorch_model.bin" in names:
        fetch = f"run `hf download {where} --local-dir FOLDER`, and load FOLDER after you "
        hint += f"; to convert it, {fetch * on_hub}run this in its folder, with PyTorch: "
        hint += _FROM_PICKLE
    hint = _gguf_hint(names) or hint
    raise KapitsaError(f"{where} has no model.safetensors{hint}")


def model_safetensors(names: Collection[str]) -> list[str]:
    """Those that are neither hidden nor an adapter's."""
    files = (name for name in names if name.endswith(".safetensors"))
    return sorted(name for name in files if not re.search(r"^\.|(^|[_/])adapters?[_.]", name))


def _gguf_hint(names: Collection[str]) -> str:
    files = sorted(name for name in names if name.lower().endswith(".gguf"))
    return f"; to load a GGUF file, name it, such as {files[0]}" if files else ""


def _indexed_shards(index: Path) -> list[str]:
    """Those that hold any of the text model. Converters often leave the others out."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise KapitsaError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise KapitsaError(f"{index} names {name!r}, which is not a file in its folder")
    return sorted({file for name, file in weight_map.items() if not NOT_TEXT.search(name)})


def weight_files(folder: Path) -> list[Path]:
    """Raises unless the folder has a config and every one of its weight files."""
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise KapitsaError(f"cannot read {folder}: {error.strerror}") from None
    if "config.json" not in names:
        raise KapitsaError(f"{folder} has no config.json{_gguf_hint(names)}")
    files = [folder / name for name in choose_weights(str(folder), names, lambda: folder / INDEX)]
    for file in files:
        if not file.is_file():
            raise KapitsaError(f"the shard {file} is missing")
    return files


def state_of(weights: list[Path], small_files: list[Path]) -> list[object]:
    """Changes whenever one of these files does, or one of the small ones comes or goes.

    Weights are too large to hash at every load. Their change time stands in: unlike the
    modification time, no program can set it back.
    """
    state: list[object] = []
    try:
        for file in weights:
            info = file.stat()
            state.append([file.name, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino])
        for file in filter(Path.is_file, small_files):
            state.append([file.name, hashlib.sha256(file.read_bytes()).hexdigest()])
    except OSError as error:
        raise KapitsaError(f"cannot read {error.filename}: {error.strerror}") from None
    return state
