"""Compiles the Metal shaders with nvcc, and reads what it says of their registers."""

import functools
import hashlib
import importlib.metadata
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from support.building import ROOT, run, tool

HEADER = ROOT / "tests" / "gpu" / "include" / "metal_stdlib"
# nvcc ignores the shaders' pragma, and would fuse multiplications and additions on its own.
FLAGS = ["-cubin", "-std=c++17", "--fmad=false", "--expt-relaxed-constexpr", "-Xptxas=-v"]
FLAGS += ["--diag-suppress=177"]  # constants that a file does not use
# Macros cannot do this, since CUDA's own use some of these words. An array in a threadgroup's
# memory needs a keyword there, and a pointer to it none.
REPLACEMENTS = {
    r"#define (KERNEL|UNROLL)\b": r"#define METAL_\1",  # the header has others
    r"#pragma clang .*": "",
    r"inline half4 quad\([^)]*threadgroup[^}]*\}": "",  # it differs only in its address space
    r"\bthreadgroup (\w+ \w+[\[;])": r"__shared__ \1",
    r"\b(device|thread|threadgroup)\b": "",
    r"\bconstant\b": "const",
    r"\b(KfPath kf_accept|Token operator)\b": r"inline \1",
    r"\binline\b": "__device__ inline",
}


class Tiles(IntEnum):
    """The header's RIG_TILES."""

    CALLED = 0
    INLINED = 1
    COUNTED = 2


class Usage(NamedTuple):
    registers: int
    spilled: int  # bytes that are stored
    stack: int  # bytes, for spills and for arrays with a varying index


@functools.cache
def toolkit():
    """The folder that holds bin/nvcc: of NVIDIA's wheels, or else on the PATH, or None."""
    try:
        return Path(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13"))
    except importlib.metadata.PackageNotFoundError:
        if (nvcc := shutil.which("nvcc")) is None:
            return None
    steps = run(nvcc, "--dryrun", "-cubin", "none.cu")  # the program may be a wrapper
    return Path(re.search(r"#\$ TOP=(.*)", steps)[1]).resolve()


def units(folder):
    """The source of each file and each variant, by the name that embed_shaders.cmake gives it."""
    shutil.rmtree(folder / "metal", ignore_errors=True)
    settings = {
        "ROOT": ROOT,
        "OUTPUT": folder / "metal" / "shaders.cpp",
        "FOLDER": folder / "metal",
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    run(tool("cmake", "cmake"), *defines, "-P", ROOT / "csrc/backend/metal/embed_shaders.cmake")
    return {path.stem: path.read_text() for path in sorted(folder.glob("metal/*.metal"))}


def compile_shaders(name, tiles, architecture="sm_90", only=".*", without=""):
    """Compiles the units whose names match into build/`name`, unless they are there already.

    Gives that folder, and each kernel's Usage. Leaving out the text `without` plants a fault.
    """
    folder = ROOT / "build" / name
    command = [toolkit() / "bin" / "nvcc", *FLAGS, f"-arch={architecture}"]
    command += [f"-DRIG_TILES={tiles:d}", f"-I{HEADER.parent}"]
    if tiles == Tiles.CALLED:
        command.append("-lineinfo")  # for the sanitizers' reports
    setup = f"{command} {run(command[0], '--version')} {HEADER.read_text()}"

    def compile_unit(unit, source):
        assert without in source
        source = source.replace(without, "")
        for pattern, replacement in REPLACEMENTS.items():
            source = re.sub(pattern, replacement, source)
        source += f"// {hashlib.sha256(setup.encode()).hexdigest()}\n"
        path, log = folder / f"{unit}.cu", folder / f"{unit}.log"
        if not (log.exists() and path.read_text() == source):
            log.unlink(missing_ok=True)
            path.write_text(source)
            log.write_text(run(*command, path, "-o", path.with_suffix(".cubin")))
        return log.read_text()

    chosen = {unit: text for unit, text in units(folder).items() if re.fullmatch(only, unit)}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        logs = "".join(pool.map(compile_unit, chosen, chosen.values()))
    found = re.findall(
        r"entry function '(\w+)'.*\n.*properties for \1\n\s*(\d+) bytes stack frame, "
        r"(\d+) bytes spill stores.*\n.*Used (\d+) registers",
        logs,
    )
    return folder, {
        kernel: Usage(int(registers), int(spilled), int(stack))
        for kernel, stack, spilled, registers in found
    }
