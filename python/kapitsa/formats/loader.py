"""From a hub id or a path to weights in memory, by way of the cache of native files."""

import contextlib
import fcntl
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kapitsa import _core
from kapitsa._errors import KapitsaError, notice
from kapitsa._home import digest, home
from kapitsa.formats import hub
from kapitsa.formats.convert import CONVERTER_VERSION, convert
from kapitsa.formats.folder import state_of
from kapitsa.formats.settings import Settings
from kapitsa.models.mapping import Spec
from kapitsa.text.tokenizer import Tokenizer

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    spec: Spec
    model: _core.Model
    packed_tokenizer: bytes | None  # read with the weights, so that damage to it shows as early

    def read_tokenizer(self) -> Tokenizer:
        packed = self.packed_tokenizer
        definition = None if packed is None else zlib.decompress(packed).decode()
        return Tokenizer(definition, self.settings.chat_template, self.settings.special_tokens)


def load_model(
    name: str, quantize: str, backend: _core.Backend, drafting: bool = False
) -> LoadedModel:
    """A model for `drafting` gets no notice and, if it is a native file, keeps its precision."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112  (Path's raises for a name that is too long)
        folder = path.resolve()
        source = str(folder)
    elif path.suffix.lower() == ".gguf":
        raise KapitsaError(f"{name}: GGUF is not supported; use the model's safetensors")
    elif os.path.isfile(path):  # noqa: PTH113
        return _load_native(path, "auto" if drafting else quantize, backend)
    elif _HUB_ID.fullmatch(name):
        folder, source = hub.fetch(name), name
    else:
        raise KapitsaError(f"there is no model at {name}, and it is not a hub id")

    precision = "q8" if quantize == "auto" else quantize
    loaded = _Conversion(folder, source, precision, backend).load()
    if quantize == "auto" and not drafting:
        notice(f"{name} runs as q8; set quantize to q4 for more speed, or none for its own weights")
    return loaded


def _load_native(path: Path, quantize: str, backend: _core.Backend) -> LoadedModel:
    if path.suffix in (".safetensors", ".json"):
        raise KapitsaError(f"{path} is one file of a model: give its folder, {path.parent}")
    file, settings = _open(path)
    if quantize not in ("auto", settings.quantize):
        raise KapitsaError(
            f"{path} was converted with quantize={settings.quantize!r} and cannot become "
            f"{quantize!r}: load the original checkpoint"
        )
    return _build(file, settings, backend)


def _open(path: Path) -> tuple[_core.NativeFile, Settings]:
    file = _core.NativeFile(os.fsencode(path))
    return file, Settings.from_json(file.read("settings"))


def _build(file: _core.NativeFile, settings: Settings, backend: _core.Backend) -> LoadedModel:
    model = _core.load_model(file, backend)
    tokenizer = file.read("tokenizer") if file.has("tokenizer") else None
    return LoadedModel(settings, Spec.from_text(file.read("spec").decode()), model, tokenizer)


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


class _Conversion:
    """Each source and precision has one place in the cache, so a changed checkpoint replaces it."""

    def __init__(self, folder: Path, source: str, quantize: str, backend: _core.Backend) -> None:
        self._folder = folder
        self._quantize = quantize
        self._backend = backend
        self._label = re.sub(r"[^\w.-]", "_", Path(source).name, flags=re.ASCII)[:80]
        self._path = home() / "models" / f"{self._label}-{quantize}-{digest(source)[:12]}.kap"
        self._fingerprint = self._take_fingerprint()

    def _take_fingerprint(self) -> str:
        return digest(state_of(self._folder), self._quantize, CONVERTER_VERSION)

    def load(self) -> LoadedModel:
        if (cached := self._load_cached()) is not None:
            return cached
        with self._writable_place() as path:
            # Another process may have done the work while this one waited for the lock.
            return self._load_cached() or self._convert(path)

    def _load_cached(self) -> LoadedModel | None:
        try:
            file, settings = _open(self._path)
            current = settings.fingerprint == self._fingerprint
            return _build(file, settings, self._backend) if current else None
        except KapitsaError:  # missing or damaged
            return None

    @contextlib.contextmanager
    def _writable_place(self) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            path = self._path
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(path.with_suffix(".lock")))
                path.with_suffix(".partial").touch()
                path.with_suffix(".partial").unlink()
            except OSError as error:
                notice(f"converting without a cache: cannot write {path.parent}: {error.strerror}")
                path = Path(stack.enter_context(_scratch_folder())) / path.name
            yield path

    def _convert(self, path: Path) -> LoadedModel:
        partial = path.with_suffix(".partial")
        try:
            convert(self._folder, partial, self._quantize, self._fingerprint, self._label)
            if self._take_fingerprint() != self._fingerprint:
                raise KapitsaError(f"{self._folder} changed while it was being converted")
            partial.replace(path)
        except OSError as error:
            raise KapitsaError(f"cannot write {path}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
        return _build(*_open(path), self._backend)
