"""Finds the model that a name stands for, and says what it is converted to."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import digest, expand, label_of
from kapitsa._formats.folder import SMALL_FILES, read_json, state_of, weight_files
from kapitsa._formats.gguf.container import part_files
from kapitsa._formats.settings import Settings
from kapitsa._loading import convert, hub
from kapitsa._loading.writing import replacing
from kapitsa._models.block.config import is_block_drafter
from kapitsa._models.checkpoint import Checkpoint, read_folder
from kapitsa._models.gguf import read_gguf

DRAFT_MODEL_PRECISION = "q6"  # at 4 bits a small model guesses worse, and 8 only cost more
KEPT = "kept"  # in place of a precision, for a checkpoint that is quantised already

_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)


def native_path(name: str) -> Path | None:
    """The file of this name, unless there is none or it needs converting."""
    path = expand(name)
    is_file = os.path.isfile(path)  # noqa: PTH113  (Path's raises for a name that is too long)
    if not is_file or _is_gguf(path):
        return None
    if path.suffix in (".safetensors", ".json"):
        raise KapitsaError(f"{path} is one file of a model: give its folder, {path.parent}")
    return path


def _is_gguf(path: Path) -> bool:
    """Some programs store GGUF files under a hash."""
    with contextlib.suppress(OSError), path.open("rb") as stream:
        return path.suffix.lower() == ".gguf" or stream.read(4) == b"GGUF"
    return False


def hub_gguf(name: str) -> tuple[str, str] | None:
    """The repository and the kind of file, for a name of the form hub/id:quant."""
    match = _HUB_ID.fullmatch(name)
    local = os.path.exists(expand(name))  # noqa: PTH110
    return (match[1], match[2]) if match and match[2] and not local else None


def _locate(name: str) -> tuple[Path, str]:
    """The checkpoint's folder or file, and a name for it that holds from any working directory."""
    path = expand(name)
    match = _HUB_ID.fullmatch(name)
    if os.path.isfile(path):  # noqa: PTH113
        path = path.parent.resolve() / path.name  # a link's own name tells its other parts
        return path, str(path)
    if os.path.isdir(path):  # noqa: PTH112
        return path.resolve(), str(path.resolve())
    if on_hub := hub_gguf(name):
        return hub.fetch_gguf(*on_hub), name
    if match and path.suffix.lower() not in (".gguf", ".kap"):
        return hub.fetch(name), name
    raise KapitsaError(f"there is no model at {name}, and it is not a hub id")


class Source:
    """A checkpoint on this machine, as it was when first seen. A hub id is fetched."""

    def __init__(self, name: str, quantize: str, drafting: bool = False) -> None:
        self.path, self.name = _locate(name)
        self.is_block_drafter = self.path.is_dir() and is_block_drafter(
            read_json(self.path / "config.json")
        )
        self._quantize = quantize
        usual = "q4" if self.is_block_drafter else DRAFT_MODEL_PRECISION if drafting else "q8"
        self.precision = usual if quantize == "auto" else quantize
        self._state = self._read_state()

    def _read_state(self) -> list[object]:
        if self.path.is_dir():
            return state_of(weight_files(self.path), [self.path / name for name in SMALL_FILES])
        return state_of(part_files(self.path), [])

    def fingerprint(self, precision: str) -> str:
        return digest(self._state, precision, convert.CONVERTER_VERSION)

    def check_request(self, published_bits: int) -> None:
        if published_bits and self._quantize not in ("auto", "none", f"q{published_bits}"):
            raise KapitsaError(
                f"{self.name} is quantised to {published_bits} bits already, and is never "
                f"rounded again: leave out quantize={self._quantize!r}, or load the original"
            )

    def read(self) -> tuple[Checkpoint, Settings]:
        """The checkpoint, whose weights are still on disk, and the settings of its native file."""
        checkpoint = read_folder(self.path) if self.path.is_dir() else read_gguf(self.path)
        bits = checkpoint.quantized_bits()
        self.check_request(bits)
        return checkpoint, replace(
            checkpoint.settings,
            fingerprint=self.fingerprint(KEPT if bits else self.precision),
            quantize="none" if bits else self.precision,
            published_bits=bits,
        )

    def write(self, checkpoint: Checkpoint, settings: Settings, out: Path) -> None:
        """The caller holds the lock for `out`."""
        with replacing(out) as partial:
            convert.convert(checkpoint, partial, settings, label_of(self.name))
            if self._read_state() != self._state:
                raise KapitsaError(f"{self.path} changed while it was being converted")
