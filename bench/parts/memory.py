"""Measuring the memory of a process."""

import multiprocessing
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

MB = 1e6

_Result = TypeVar("_Result")


def resident_bytes() -> int:
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def in_new_process(work: Callable[..., _Result], *arguments: object) -> _Result:
    """So that the work finds no memory that earlier work has left."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, arguments)
