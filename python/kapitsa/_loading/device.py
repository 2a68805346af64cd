"""Chooses the backend that a model runs on."""

import contextlib
import os
import platform

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, notice
from kapitsa._base.home import self_test_file

DEVICES = ("auto", "cpu", "metal")

_PASSED = "passed"
_FAULT = "the kernel "  # how the self-test starts each of its findings


def open_backend(device: object, threads: object) -> _core.Backend:
    device = checks.choice("device", device, DEVICES)
    count = 0 if threads is None else checks.integer("threads", threads, range(1, 1025))
    if device == "metal" or (device == "auto" and _core.metal_present()):
        try:
            return _tested_metal(count)
        except KapitsaError as error:
            if device == "metal":
                raise KapitsaError(f"device 'metal' is not available: {error}") from None
            notice(f"running on the CPU, because Metal cannot be used: {error}")
    return _core.cpu_backend(count, os.environ.get("KAPITSA_ISA", ""))


def self_test(backend: _core.Backend, again: bool = False) -> str | None:
    """What is wrong with Metal's kernels on this machine, if anything.

    The result is remembered until the GPU, the shaders or the system, which compiles them, changes.
    An error such as a lack of memory may pass, so it is raised and not remembered.
    """
    path = self_test_file(backend.name, platform.version(), _core.metal_shader_digest())
    with contextlib.suppress(OSError, ValueError):
        known = path.read_text()
        if not again and known == _PASSED:
            return None
        if not again and known.startswith(_FAULT):
            return f"{known.splitlines()[0]} (delete {path} to test it again)"
    fault = _core.metal_self_test(backend)
    with contextlib.suppress(OSError):  # then the next run tests again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(fault or _PASSED)
    return fault


def _tested_metal(threads: int) -> _core.Backend:
    backend = _core.metal_backend(threads)
    if (fault := self_test(backend)) is not None:
        raise KapitsaError(fault)
    return backend
