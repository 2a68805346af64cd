"""From a hub id or a path to weights in memory, by way of the cache of native files."""

import contextlib
import fcntl
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from kapitsa import _core
from kapitsa._errors import KapitsaError, notice
from kapitsa._home import digest, home
from kapitsa.formats import hub
from kapitsa.formats.checkpoint import Checkpoint, read_folder
from kapitsa.formats.convert import CONVERTER_VERSION, convert, weight_bytes
from kapitsa.formats.folder import SMALL_FILES, read_json, state_of, weight_files
from kapitsa.formats.gguf import read_gguf
from kapitsa.formats.gguf.container import part_files
from kapitsa.formats.memory import check_fits
from kapitsa.formats.settings import Settings
from kapitsa.models.block.config import is_block_drafter
from kapitsa.models.layout import Spec
from kapitsa.text.tokenizer import Tokenizer

T = TypeVar("T")

_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)
_DRAFT_MODEL_PRECISION = "q6"  # at 4 bits a small model guesses worse, and 8 only cost more
_KEPT = "kept"  # in place of a precision, for a checkpoint that is quantised already


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    spec: Spec
    model: _core.Model
    file: _core.NativeFile
    packed_tokenizer: bytes | None  # read with the weights, so that damage to it shows as early

    def read_tokenizer(self) -> Tokenizer:
        packed = self.packed_tokenizer
        definition = None if packed is None else zlib.decompress(packed).decode()
        return Tokenizer(definition, self.settings.chat_template, self.settings.special_tokens)


def load_model(name: str, quantize: str, backend: _core.Backend) -> LoadedModel:
    def build(file: _core.NativeFile) -> LoadedModel:
        model = _core.load_model(file, backend)
        settings = Settings.from_json(file.read("settings"))
        spec = Spec.from_text(file.read("spec").decode())
        tokenizer = file.read("tokenizer") if file.has("tokenizer") else None
        return LoadedModel(settings, spec, model, file, tokenizer)

    return open_model(name, quantize, build)[0]


def open_model(
    name: str, quantize: str, build: Callable[[_core.NativeFile], T], drafting: bool = False
) -> tuple[T, Settings]:
    """Gives `build` the native file, which is made again if that finds it damaged.

    A model for `drafting` gets no notice and, if it is a native file, keeps its precision.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises for an unknown user)
    is_file = os.path.isfile(path)  # noqa: PTH113  (Path's raises for a name that is too long)
    if is_file and not _is_gguf(path):
        return _load_native(path, "auto" if drafting else quantize, build)
    match = _HUB_ID.fullmatch(name)
    if is_file:
        path = path.parent.resolve() / path.name  # a link's own name tells its other parts
        source = str(path)
    elif os.path.isdir(path):  # noqa: PTH112
        path = path.resolve()
        source = str(path)
    elif match and match[2]:
        path, source = hub.fetch_gguf(match[1], match[2]), name
    elif match and path.suffix.lower() not in (".gguf", ".kap"):
        path, source = hub.fetch(name), name
    else:
        raise KapitsaError(f"there is no model at {name}, and it is not a hub id")

    if path.is_dir() and is_block_drafter(read_json(path / "config.json")):
        if not drafting:
            raise KapitsaError(f"{name} is a drafter: give it as draft, beside its target")
        quantize = "q4" if quantize == "auto" else quantize
    elif drafting and quantize == "auto":
        quantize = _DRAFT_MODEL_PRECISION
    built, settings = _Conversion(path, source, quantize, build).load()
    if quantize == "auto" and not drafting and not settings.published_bits:
        notice(f"{name} runs as q8; set quantize to q4 for more speed, or none for its own weights")
    return built, settings


def _is_gguf(path: Path) -> bool:
    """Some programs store GGUF files under a hash."""
    with contextlib.suppress(OSError), path.open("rb") as stream:
        return path.suffix.lower() == ".gguf" or stream.read(4) == b"GGUF"
    return False


def _load_native(
    path: Path, quantize: str, build: Callable[[_core.NativeFile], T]
) -> tuple[T, Settings]:
    if path.suffix in (".safetensors", ".json"):
        raise KapitsaError(f"{path} is one file of a model: give its folder, {path.parent}")
    file, settings = _open(path)
    if quantize not in ("auto", settings.quantize, settings.precision):
        raise KapitsaError(
            f"{path} was converted with quantize={settings.precision!r} and cannot become "
            f"{quantize!r}: load the original checkpoint"
        )
    return build(file), settings


def _open(path: Path) -> tuple[_core.NativeFile, Settings]:
    file = _core.NativeFile(os.fsencode(path))
    check_fits(str(path), file.size)
    return file, Settings.from_json(file.read("settings"))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The holder removes the file, so one who waited on it must start again with a new one."""
    while True:
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                current = os.path.samestat(os.fstat(lock.fileno()), path.stat())
            except FileNotFoundError:
                current = False
            if current:
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                return


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory()
    except OSError as error:
        raise KapitsaError(
            f"no temporary folder ({error.strerror}): set KAPITSA_HOME to a writable one"
        ) from None


class _Conversion(Generic[T]):
    """Each source and precision has one place in the cache, so a changed checkpoint replaces it."""

    def __init__(
        self, path: Path, source: str, quantize: str, build: Callable[[_core.NativeFile], T]
    ) -> None:
        self._path = path
        self._source = source
        self._quantize = quantize
        self._build = build
        self._label = re.sub(r"[^\w.-]", "_", Path(source).name, flags=re.ASCII)[:80]
        self._state = self._read_state()

    def _read_state(self) -> list[object]:
        if self._path.is_dir():
            return state_of(weight_files(self._path), [self._path / name for name in SMALL_FILES])
        return state_of(part_files(self._path), [])

    def _fingerprint(self, precision: str) -> str:
        return digest(self._state, precision, CONVERTER_VERSION)

    def _place(self, precision: str) -> Path:
        return home() / "models" / f"{self._label}-{precision}-{digest(self._source)[:12]}.kap"

    def load(self) -> tuple[T, Settings]:
        precision = "q8" if self._quantize == "auto" else self._quantize
        if cached := self._load_cached(precision) or self._load_cached(_KEPT):
            self._check_request(cached[1].published_bits)
            return cached

        checkpoint = read_folder(self._path) if self._path.is_dir() else read_gguf(self._path)
        bits = checkpoint.quantized_bits()
        self._check_request(bits)
        quantize, precision = ("none", _KEPT) if bits else (precision, precision)
        check_fits(self._source, weight_bytes(checkpoint, quantize))
        settings = replace(
            checkpoint.settings,
            fingerprint=self._fingerprint(precision),
            quantize=quantize,
            published_bits=bits,
        )
        with self._writable_place(self._place(precision)) as path:
            # Another process may have done the work while this one waited for the lock.
            return self._load_cached(precision) or self._convert(checkpoint, settings, path)

    def _check_request(self, published_bits: int) -> None:
        keeping = ("auto", "none", _DRAFT_MODEL_PRECISION, f"q{published_bits}")
        if published_bits and self._quantize not in keeping:
            raise KapitsaError(
                f"{self._source} is quantised to {published_bits} bits already, and is never "
                f"rounded again: leave out quantize={self._quantize!r}, or load the original"
            )

    def _load_cached(self, precision: str) -> tuple[T, Settings] | None:
        try:
            file, settings = _open(self._place(precision))
            current = settings.fingerprint == self._fingerprint(precision)
            return (self._build(file), settings) if current else None
        except KapitsaError:  # missing or damaged
            return None

    @contextlib.contextmanager
    def _writable_place(self, path: Path) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(path.with_suffix(".lock")))
                path.with_suffix(".partial").touch()
                path.with_suffix(".partial").unlink()
            except OSError as error:
                notice(f"converting without a cache: cannot write {path.parent}: {error.strerror}")
                path = Path(stack.enter_context(_scratch_folder())) / path.name
            yield path

    def _convert(
        self, checkpoint: Checkpoint, settings: Settings, path: Path
    ) -> tuple[T, Settings]:
        partial = path.with_suffix(".partial")
        try:
            convert(checkpoint, partial, settings, self._label)
            if self._read_state() != self._state:
                raise KapitsaError(f"{self._path} changed while it was being converted")
            partial.replace(path)
        except OSError as error:
            raise KapitsaError(f"cannot write {path}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
        return self._build(_open(path)[0]), settings
