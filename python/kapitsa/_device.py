"""Chooses the backend that a model runs on."""

import os

from kapitsa import _checks, _core
from kapitsa._errors import KapitsaError

DEVICES = ("auto", "cpu", "metal")


def open_backend(device: object, threads: object) -> _core.Backend:
    if _checks.choice("device", device, DEVICES) == "metal":
        raise KapitsaError("device 'metal' is not available: this build has only the CPU backend")
    count = 0 if threads is None else _checks.integer("threads", threads, range(1, 1025))
    return _core.cpu_backend(count, os.environ.get("KAPITSA_ISA", ""))
