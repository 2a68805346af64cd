"""Runs compilers and CMake from tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def not_tested(reason):
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop(f"NOT TESTED: {reason}")


def tool(name, package):
    found = shutil.which(name, path=PATH)
    if found is None:
        not_tested(f"{name} is missing; install {package}")
    return found


def run(*command):
    result = subprocess.run(
        command,
        env=os.environ | {"PATH": PATH},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        line = " ".join(map(str, command))
        pytest.fail(f"{line} exited with {result.returncode}\n{result.stdout}", pytrace=False)
    return result.stdout


def cmake_build(source, name, *options):
    cmake = tool("cmake", "cmake")
    tool("ninja", "ninja-build")
    folder = ROOT / "build" / name
    run(cmake, "-S", source, "-B", folder, "-G", "Ninja", *options)
    run(cmake, "--build", folder, "--parallel", str(os.cpu_count() or 1))
    return folder


def build(name, *options):
    """The library and its C++ tests."""
    usual = ("-DKAPITSA_TESTS=ON", "-DKAPITSA_WERROR=ON", "-DKAPITSA_PYTHON=OFF")
    chosen = os.environ.get("CMAKE_ARGS", "").split()  # as for the Python module
    return cmake_build(ROOT, name, *usual, *chosen, *options)
