"""The sources compile with the oldest GCC that the manual names, and with a recent one.

Each version's standard headers include fewer others, so a missing #include shows only in a new one.
"""

import json
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pybind11
import pytest

from support.building import ROOT, run, tool

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("micromamba"),
    reason="it needs Linux, and micromamba to install the compilers",
)


@pytest.mark.parametrize("version", [11, 16])
def test_gcc_accepts_the_sources(tmp_path, version):
    prefix = ROOT / "build" / f"gcc-{version}"
    if not (compiler := prefix / "bin" / "g++").exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, f"gxx={version}")
    options = [f"-DKAPITSA_{name}=ON" for name in ("PYTHON", "TESTS", "WERROR")]
    options += [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    options += [f"-DPython_EXECUTABLE={sys.executable}"]
    options += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    run(tool("cmake", "cmake"), "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *options)
    units = json.loads((tmp_path / "compile_commands.json").read_text())
    assert units

    def check(unit):
        run(*shlex.split(unit["command"]), "-fsyntax-only", cwd=unit["directory"])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(check, units))
