"""Builds the rig that runs the Metal host and shaders on an NVIDIA GPU; see docs/metal.md.

Run as a script it builds, and fails if there is no GPU. With "time" it then times a pass.
"""

import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from support.building import ROOT, alone_in, cmake_build, native_build, run
from support.cuda import Tiles, compile_shaders, toolkit
from support.other_core import call_with_core

# What pass_time.cpp needs, as patterns of units.
TIMED = r"product\.q[46]g64|attention(\.attend_128)?|kv|rank|rows"
COMPUTE_CAPABILITY = (75, 76)  # the driver's numbers for those two attributes


def gpu_architecture():
    """Of the first GPU, such as "sm_90", or None."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, digits = ctypes.c_int(), [ctypes.c_int(), ctypes.c_int()]
    if driver.cuInit(0) != 0 or driver.cuDeviceGet(ctypes.byref(device), 0) != 0:
        return None
    for digit, attribute in zip(digits, COMPUTE_CAPABILITY, strict=True):
        assert driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device) == 0
    return f"sm_{digits[0].value}{digits[1].value}"


@dataclass(frozen=True)
class Rig:
    folder: Path
    kernels: Path

    @classmethod
    def build(cls, tiles=Tiles.CALLED, only=".*"):
        options = [f"-DCORE={native_build('kapitsa_tests')}", f"-DCUDA={toolkit()}"]
        folder = cmake_build(ROOT / "tests" / "gpu", "gpu", *options)
        with alone_in(folder):
            architecture = gpu_architecture() or "sm_90"
            kernels, _ = compile_shaders(f"gpu/{tiles.name.lower()}", tiles, architecture, only)
        return cls(folder, kernels)

    def run(self, *command):
        return run(*command, KAPITSA_RIG_KERNELS=self.kernels)

    def call(self, function, *arguments):
        """Calls a module's function in a new process, whose kapitsa has the rig for Metal."""
        environment = os.environ | {"KAPITSA_RIG_KERNELS": str(self.kernels)}
        return call_with_core(self.folder, environment, function, arguments)


def main(timing):
    if toolkit() is None:
        sys.exit("NOT TESTED: nvcc is missing; pip install --group gpu")
    print("Building the rig, which takes some minutes of processor time at first.", flush=True)
    rig = Rig.build(Tiles.INLINED, TIMED) if timing else Rig.build()
    if gpu_architecture() is None:
        sys.exit("NOT TESTED: there is no NVIDIA GPU. The rig is built, but has not run.")
    if timing:
        print(rig.run(rig.folder / "pass_time"), end="")


if __name__ == "__main__":
    main(timing=sys.argv[1:] == ["time"])
