"""From a hub id or a path to weights in memory, by way of the cache of native files."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from kapitsa import _core
from kapitsa._base.errors import DamagedError, KapitsaError, notice
from kapitsa._base.home import model_file
from kapitsa._base.progress import hint
from kapitsa._formats.gguf.metadata import refuse_unknown
from kapitsa._formats.settings import Settings
from kapitsa._loading.native import open_native
from kapitsa._loading.precision import weight_bytes
from kapitsa._loading.source import KEPT, NO_ADAPTER, Source, native_path
from kapitsa._loading.stored import stored_model
from kapitsa._loading.writing import locked
from kapitsa._models.gguf import IGNORED_KEYS_ENTRY

T = TypeVar("T")
Build = Callable[[_core.NativeFile, Settings], T]


def open_model(
    name: str, quantize: str, build: Build[T], drafting: bool = False, adapter: str | None = None
) -> T:
    """Gives `build` the native file, which is made again if that finds it damaged.

    A model for `drafting` gets no notice and, if it is a native file, keeps its precision.
    """
    if path := native_path(name) or stored_model(name, quantize):
        if adapter not in (None, NO_ADAPTER):
            raise KapitsaError(f"an adapter needs its base model in safetensors, unlike {name}")
        return _load_native(path, "auto" if drafting else quantize, build)
    source = Source(name, quantize, drafting, adapter)
    if source.is_trained_drafter and not drafting:
        raise KapitsaError(f"{name} is a drafter: give it as draft, beside its target")
    conversion = _Conversion(source, build)
    built, settings = conversion.load()
    if conversion.converted and quantize == "auto" and not drafting and not settings.published_bits:
        hint(f"{name} runs as q8; set quantize to q4 for more speed, or none for its own weights")
    return built


def _load_native(path: Path, quantize: str, build: Build[T]) -> T:
    file, settings = open_native(path)
    if quantize not in ("auto", settings.quantize, settings.precision):
        raise KapitsaError(
            f"{path} was converted with quantize={settings.precision!r} and cannot become "
            f"{quantize!r}: load the original checkpoint"
        )
    return build(file, settings)


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory()
    except OSError as error:
        raise KapitsaError(
            f"no temporary folder ({error.strerror}): set KAPITSA_HOME to a writable one"
        ) from None


@contextlib.contextmanager
def _writable_place(path: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path))
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            notice(f"converting without a cache: cannot write {path.parent}: {error.strerror}")
            path = Path(stack.enter_context(_scratch_folder())) / path.name
        yield path


class _Conversion(Generic[T]):
    def __init__(self, source: Source, build: Build[T]) -> None:
        self._source = source
        self._build = build
        self.converted = False  # and not found in the cache

    def load(self) -> tuple[T, Settings]:
        source = self._source
        if cached := self._load_cached(source.precision) or self._load_cached(KEPT):
            source.check_request(cached[1].published_bits)
            return cached

        checkpoint, settings = source.read()
        _core.check_fits(
            source.name, weight_bytes(checkpoint, settings.quantize), _core.usable_memory("/")
        )
        precision = KEPT if settings.published_bits else source.precision
        with _writable_place(model_file(source.name, precision)) as path:
            # Another process may have done the work while this one waited for the lock.
            if cached := self._load_cached(precision):
                return cached
            source.write(checkpoint, settings, path)
            self.converted = True
            return self._build(*open_native(path)), settings

    def _load_cached(self, precision: str) -> tuple[T, Settings] | None:
        """None if it is missing, stale or damaged. No other failure would converting mend."""
        path = model_file(self._source.name, precision)
        if not os.path.isfile(path):  # noqa: PTH113  (Path's raises for an unreadable folder)
            return None
        try:
            file, settings = open_native(path)
            if settings.fingerprint != self._source.fingerprint(precision):
                return None
            if file.has(IGNORED_KEYS_ENTRY):
                keys = file.read(IGNORED_KEYS_ENTRY).decode(errors="replace").split()
                refuse_unknown(keys, self._source.path.name)
            return self._build(file, settings), settings
        except DamagedError:
            return None
