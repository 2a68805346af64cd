"""Chooses between Metal and the CPU, and tells the user what takes time and what was chosen."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from kapitsa import _core
from kapitsa._base.errors import UnfitError, notice
from kapitsa._base.home import device_notes_folder
from kapitsa._base.progress import task_bar

T = TypeVar("T")
BackendFor = Callable[[_core.NativeFile], _core.Backend]


def _clock_ms() -> float:
    return 1000 * time.perf_counter()


@contextlib.contextmanager
def _progress_bars() -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes a task and its share that is done, for one task at a time."""
    with contextlib.ExitStack() as stack:
        bars: dict[str, Callable[[float], None]] = {}

        def show(task: str, share: float) -> None:
            if task not in bars:
                stack.close()
                bars.clear()
                bars[task] = stack.enter_context(task_bar(task))
            bars[task](share)
            if share == 1:
                stack.close()
                bars.clear()

        yield show


def load_on_device(device: str, threads: int, model: str, load: Callable[[BackendFor], T]) -> T:
    """Calls `load`, and again for the CPU if "auto" finds that Metal cannot run the model."""
    with _progress_bars() as progress:
        chosen = _core.Device(device, threads, device_notes_folder(), progress)

        def tell() -> None:
            notice(f"running {model} on the CPU, because {os.fsdecode(chosen.reason)}")

        if chosen.passed_over_gpu:
            tell()

        def backend_for(file: _core.NativeFile) -> _core.Backend:
            if chosen.take_cpu_if_faster(file, _core.usable_memory("/"), _clock_ms):
                tell()
            return chosen.backend

        try:
            return load(backend_for)
        except UnfitError as error:
            if not chosen.fall_back(str(error).encode(errors="replace")):
                raise
            tell()
    # Outside the handler, whose traceback holds what was loaded on the GPU.
    return load(backend_for)


def metal_faults() -> str | None:
    """Runs all of the self-test anew."""
    with _progress_bars() as progress:
        return _core.test_metal(device_notes_folder(), progress)
