"""The library's own CMake files, the core, the bindings and the Metal host, compiled for a Mac.

Zig has Apple's C and C++ headers but no frameworks, so Metal's headers are the stand-in's and
nothing is linked.
"""

import importlib.util
import re
import shutil
import sysconfig
from pathlib import Path

import pybind11
import pytest

from support.building import ROOT, attempt, cmake_build, not_tested, run, tool
from support.emulation import SOURCES, clang

HEADERS = f"-I{SOURCES / 'emulation' / 'include'}"
ARM64_MACH_O = bytes.fromhex("cffaedfe0c000001")


@pytest.fixture(scope="module")
def compiler():
    clang()
    if (zig := importlib.util.find_spec("ziglang")) is None:
        not_tested("zig is missing; pip install --group metal")
    compiler = ROOT / "build" / "zig-c++"
    compiler.parent.mkdir(exist_ok=True)
    # With -c even for CMake's probes, because a link would first build all of libc++.
    options = "-target aarch64-macos.14.0 -mcpu=apple_m1 -c -g0 -fno-sanitize=undefined"
    compiler.write_text(f'#!/bin/sh\nexec "{Path(zig.origin).parent}/zig" c++ {options} "$@"\n')
    compiler.chmod(0o755)
    return compiler


def for_a_mac(compiler, *flags):
    settings = {
        "SYSTEM_NAME": "Darwin",
        "SYSTEM_PROCESSOR": "arm64",
        "BUILD_TYPE": "Unoptimised",
        "CXX_COMPILER": compiler,
        "CXX_COMPILER_LAUNCHER": "",
        "OBJCXX_COMPILER": compiler,
        "OBJCXX_FLAGS": " ".join([HEADERS, "-Wunguarded-availability-new", *flags]),
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "INSTALL_NAME_TOOL": shutil.which("true"),
    }
    return [f"-DCMAKE_{name}={value}" for name, value in settings.items()]


def test_a_host_that_does_not_compile_is_left_out_and_quoted(compiler, tmp_path):
    cmake = [tool("cmake", "cmake"), "-S", ROOT, "-B", tmp_path, "-G", "Ninja"]
    cmake += for_a_mac(compiler, "-DgpuAddress=")
    assert "Building without Metal" in run(*cmake)
    assert "driver.mm.o" not in (tmp_path / "build.ninja").read_text()

    (tmp_path / "main.cpp").write_text(
        '#include <cstdio>\n#include "backend/metal/absent.cpp"\n'
        "int main() try { if (kapitsa::metal::present()) kapitsa::metal::make_backend(); }\n"
        "catch (const kapitsa::Error& error) { std::puts(error.what()); }\n"
    )
    folders = [ROOT / "csrc", ROOT / "csrc/include", tmp_path / "csrc/without_metal"]
    includes = [f"-I{folder}" for folder in folders]
    assert includes[-1] in (tmp_path / "build.ninja").read_text()
    run(clang(), "-std=c++20", *includes, tmp_path / "main.cpp", "-o", tmp_path / "main")
    said = run(tmp_path / "main")
    assert re.fullmatch(r"its host did not compile .*Metal\.h:\d+:\d+: error: .+\n", said)

    run(*cmake, "-DKAPITSA_REQUIRE_METAL=ON")
    assert "driver.mm.o" in (tmp_path / "build.ninja").read_text()
    assert attempt(*cmake, "-DKAPITSA_METAL=OFF").returncode != 0


def test_the_core_the_bindings_and_the_host_compile_for_macos(compiler):
    folder = cmake_build(ROOT, "macos", "-DKAPITSA_WERROR=ON", *for_a_mac(compiler))
    for name in ("metal/driver.mm.o", "unity_metal_cxx.cxx.o", "unity_engine_cxx.cxx.o"):
        [path] = folder.rglob(name)
        assert path.read_bytes().startswith(ARM64_MACH_O)
    [exported] = folder.rglob("kapitsaTargets.cmake")
    assert "-framework Metal" in exported.read_text()
    assert list(folder.rglob("absent.cpp.o")) == []
    assert list(folder.glob("csrc/CMakeFiles/kapitsa_i8mm.dir/**/*.o"))

    # The bindings, with this Python's headers. Types such as int64_t are others on a Mac.
    bindings = folder / "bindings.cpp"
    sources = sorted((ROOT / "csrc" / "bindings").glob("*.cpp"))
    bindings.write_text("".join(f'#include "{path}"\n' for path in sources))
    config = Path(sysconfig.get_config_h_filename())
    python = [sysconfig.get_path("include"), config.parent, pybind11.get_include()]
    run(
        *(compiler, "-std=c++20", "-Wall", "-Wextra", "-Werror", '-DKAPITSA_VERSION="0"'),
        *(f"-I{ROOT / name}" for name in ("csrc", "csrc/include")),
        *(f"-isystem{path}" for path in python),
        *(bindings, "-o", bindings.with_suffix(".o")),
    )
    assert bindings.with_suffix(".o").read_bytes().startswith(ARM64_MACH_O)
