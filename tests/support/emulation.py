"""Builds the Metal emulation, and runs programs and Python functions under it."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from support.building import ROOT, cmake_build, native_build, not_tested, run, tool
from support.other_core import call_with_core

SOURCES = ROOT / "tests" / "metal"
COMPILER = SOURCES / "emulation" / "compile_shader.py"


def clang():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("Metal is emulated on x86 Linux only")
    return tool("clang++-19", "clang-19 and libclang-rt-19-dev")


def library(name):
    path = run(clang(), f"-print-file-name={name}").strip()
    if not Path(path).is_file():
        not_tested(f"{name} is missing; install libclang-rt-19-dev")
    return path


def _shader_folder(folder, option=""):
    inputs = COMPILER.read_bytes() + (COMPILER.parent / "include" / "metal_stdlib").read_bytes()
    if option == "--counted":
        inputs += COMPILER.with_name("count_instructions.py").read_bytes()
    shaders = folder / "shaders" / (hashlib.sha256(inputs).hexdigest()[:16] + option)
    shaders.mkdir(parents=True, exist_ok=True)
    command = f'exec "{sys.executable}" "{COMPILER}" "{clang()}" "$1" {option}'
    (shaders / "compile").write_text(f"#!/bin/sh\nunset LD_PRELOAD\n{command}\n")
    (shaders / "compile").chmod(0o755)
    return shaders


@dataclass(frozen=True)
class Emulation:
    folder: Path
    shaders: Path  # compiled, and named by their source

    @classmethod
    def build(cls):
        library("libclang_rt.asan-x86_64.so")
        core = native_build("kapitsa_tests")
        options = [f"-DCMAKE_CXX_COMPILER={clang()}", f"-DCORE={core}"]
        folder = cmake_build(SOURCES, "emulation", *options)
        emulation = cls(folder, _shader_folder(folder))
        emulation.check("host_builds_every_kernel")  # compiles the shaders
        return emulation

    def environment(self, **settings):
        """The settings are those of controls.h. By default thin products take the scalar form."""
        settings = {"SHADERS": self.shaders, "product_us": 100} | settings
        return os.environ | {f"KAPITSA_EMULATION_{key}": str(settings[key]) for key in settings}

    def run(self, word="", **settings):
        """Runs the C++ tests whose names contain the word."""
        return subprocess.run(
            [self.folder / "metal_tests", word],
            env=self.environment(**settings),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    def check(self, word="", **settings):
        result = self.run(word, **settings)
        assert result.returncode == 0, result.stdout
        assert result.stdout.endswith(" passed, 0 failed\n"), result.stdout

    def call(self, function, *arguments, **settings):
        """Calls a module's function in a new process, whose kapitsa has the emulated backend."""
        # The sanitizer must be loaded first, and needs the C++ library to be there already.
        preload = [library("libclang_rt.asan-x86_64.so"), library("libstdc++.so")]
        preload.append(str(self.folder / "libemulation.so"))  # for the shaders to link with
        options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=8"  # for Python's sake
        sanitizer = {"LD_PRELOAD": ":".join(preload), "ASAN_OPTIONS": options}
        environment = self.environment(**settings) | sanitizer
        return call_with_core(self.folder, environment, function, arguments)

    def metered(self):
        """The same, with shaders that count their loads and do not check them."""
        return replace(self, shaders=_shader_folder(self.folder, "--metered"))

    def counted(self):
        """The same, with only a few kernels, which count their instructions."""
        return replace(self, shaders=_shader_folder(self.folder, "--counted"))

    def with_fault(self, scratch, shader, right, wrong):
        """The same, but that one shader was compiled with `wrong` in place of `right`."""
        embedded = (self.folder / "shaders.cpp").read_text()
        shaders = scratch / "shaders"
        shutil.copytree(self.shaders, shaders, copy_function=os.symlink)
        for path in shaders.glob("*.metal"):
            source = path.read_text()
            if source.startswith(f"// {shader}\n") and f'{source})shader"' in embedded:
                assert source.count(right) == 1, f"{shader} no longer has one {right!r}"
                for link in shaders.glob(f"{path.stem}.*"):
                    link.unlink()
                path.write_text(source.replace(right, wrong))
                run(shaders / "compile", path.with_suffix(""))
                return replace(self, shaders=shaders)
        raise AssertionError(f"there is no shader {shader}")


def value(name):
    """Within `Emulation.call`: a setting or count of controls.h, to use through `.value`."""
    function = ctypes.CDLL("libemulation.so").emulation_value
    function.restype = ctypes.POINTER(ctypes.c_int64)
    return function(name.encode()).contents


@contextlib.contextmanager
def counting(*names):
    """Gives a dictionary, which afterwards holds how much each count has grown."""
    grown = {name: -value(name).value for name in names}
    yield grown
    for name in names:
        grown[name] += value(name).value
