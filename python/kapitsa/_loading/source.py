"""Finds the model that a name stands for, and says what it is converted to."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kapitsa._base.errors import KapitsaError, UnknownModelError
from kapitsa._base.home import digest, expand, label_of
from kapitsa._formats import lora
from kapitsa._formats.folder import ADAPTER_CONFIG, SMALL_FILES, read_json, state_of, weight_files
from kapitsa._formats.gguf.container import part_files
from kapitsa._formats.lora import Adapter
from kapitsa._formats.settings import Settings
from kapitsa._loading import convert, hub, hub_names
from kapitsa._loading.hub_names import HubName
from kapitsa._loading.inventory import advice_for
from kapitsa._loading.writing import replacing
from kapitsa._models.block.kinds import drafter_precision, is_trained_drafter
from kapitsa._models.checkpoint import Checkpoint, read_folder
from kapitsa._models.gguf import read_gguf

DRAFT_MODEL_PRECISION = "q6"  # at 4 bits a small model guesses worse, and 8 only cost more
KEPT = "kept"  # in place of a precision, for a checkpoint that is quantised already
NO_ADAPTER = "none"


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


def hub_name(name: str) -> HubName | None:
    """What it means on the hub, unless it is a path here."""
    return None if os.path.exists(expand(name)) else hub_names.parse(name)  # noqa: PTH110


def _locate(name: str, fetch: Callable[[str], Path], what: str) -> tuple[Path, str]:
    """Its folder or file, and a name for it that holds from any working directory."""
    path = expand(name)
    if os.path.isfile(path):  # noqa: PTH113
        path = path.parent.resolve() / path.name  # a link's own name tells its other parts
        return path, str(path)
    if os.path.isdir(path):  # noqa: PTH112
        return path.resolve(), str(path.resolve())
    if (parsed := hub_name(name)) is None:
        raise UnknownModelError(f"there is no {what} at {name}, and it is not a hub id")
    return fetch(str(parsed)), str(parsed)


def _base_of(adapter: Adapter) -> str:
    """A path in its config is from wherever training ran, which is often the folder above."""
    base, revision = adapter.base()
    for path in (expand(base), adapter.folder.parent / base):
        if os.path.isdir(path):  # noqa: PTH112
            return str(path.absolute())
    return f"{base}@{revision}" if revision else base


def _is_trained_drafter(path: Path) -> bool:
    return path.is_dir() and is_trained_drafter(read_json(path / "config.json"))


class Source:
    """A checkpoint on this machine, as it was when first seen. A hub id is fetched."""

    def __init__(
        self, name: str, quantize: str, drafting: bool = False, adapter: str | None = None
    ) -> None:
        self._quantize, self._drafting = quantize, drafting
        self._adapter: Adapter | None = None
        base_alone = adapter == NO_ADAPTER
        adapter = None if base_alone else adapter
        if adapter is not None:  # first, since it is small and may be refused
            folder, adapter = _locate(adapter, hub.fetch_adapter, "adapter")
            self._adapter = Adapter(folder.parent if folder.name in lora.WEIGHTS else folder)
        try:
            self.path, self.name = self._locate_model(name)
        except UnknownModelError as error:
            advice = "" if drafting else f". {advice_for(name)}"  # nobody typed a default drafter
            raise KapitsaError(f"{str(error).rstrip('.')}{advice}") from None
        if self.path.is_dir() and lora.is_alone(self.path):
            if adapter is not None or base_alone:
                raise KapitsaError(f"{name} is an adapter itself: give its base as the model")
            adapter, self._adapter = self.name, Adapter(self.path)
            base = _base_of(self._adapter)
            try:
                self.path, self.name = self._locate_model(base)
            except KapitsaError as error:
                raise KapitsaError(f"{name} is an adapter, and needs its base: {error}") from None

        self.is_trained_drafter = _is_trained_drafter(self.path)
        self.precision = self._precision(self.path)
        if adapter is None:
            if not base_alone and not drafting:  # a draft model changes no reply
                self._refuse_unnamed_adapter(name)
        elif self.is_trained_drafter or not self.path.is_dir():
            raise KapitsaError(
                f"an adapter needs its base model in safetensors, unlike {self.name}"
            )
        else:
            self.name = f"{self.name}+{adapter}"
        self._state = self._read_state()

    def _locate_model(self, name: str) -> tuple[Path, str]:
        needs_text = not self._drafting and self._adapter is None  # which may bring a tokenizer
        return _locate(name, lambda hub_id: hub.fetch(hub_id, self._precision, needs_text), "model")

    def _precision(self, path: Path) -> str:
        if self._quantize != "auto":
            return self._quantize
        if _is_trained_drafter(path):
            return drafter_precision(read_json(path / "config.json"))
        return DRAFT_MODEL_PRECISION if self._drafting else "q8"

    def _refuse_unnamed_adapter(self, name: str) -> None:
        for folder, given in ((self.path, name), (self.path / "adapters", self.path / "adapters")):
            if (folder / ADAPTER_CONFIG).is_file():
                raise KapitsaError(
                    f"{name} holds both a model and an adapter: set adapter to {given} to use "
                    f"that, or to {NO_ADAPTER} for the model alone"
                )

    def _read_state(self) -> list[object]:
        if not self.path.is_dir():
            return state_of(part_files(self.path), [])
        state = state_of(weight_files(self.path), [self.path / name for name in SMALL_FILES])
        if adapter := self._adapter:
            small = [adapter.folder / name for name in (*SMALL_FILES, ADAPTER_CONFIG)]
            state += state_of([adapter.file], small)
        return state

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
        checkpoint = (
            read_folder(self.path, self._adapter) if self.path.is_dir() else read_gguf(self.path)
        )
        bits = checkpoint.quantized_bits()
        self.check_request(bits)
        return checkpoint, replace(
            checkpoint.settings,
            fingerprint=self.fingerprint(KEPT if bits else self.precision),
            quantize="none" if bits else self.precision,
            published_bits=bits,
        )

    def write(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        out: Path,
        own_text: str = "",
        alone: bool = False,
    ) -> None:
        """The caller holds the lock for `out`. The last two are as in `convert`."""
        with replacing(out) as partial:
            convert.convert(checkpoint, partial, settings, label_of(self.name), own_text, alone)
            if self._read_state() != self._state:
                raise KapitsaError(f"{self.path} changed while it was being converted")
