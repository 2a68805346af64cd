"""Runs compilers and CMake from tests."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])

# What libkapitsa.a needs beside the C++ runtime, for a program that is linked without CMake.
SYSTEM_LIBRARIES = ["-pthread"]
if sys.platform == "darwin":
    for framework in ("Metal", "Foundation", "CoreGraphics"):
        SYSTEM_LIBRARIES += ["-framework", framework]


def not_tested(reason):
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop(f"NOT TESTED: {reason}")


def tool(name, package):
    found = shutil.which(name, path=PATH)
    if found is None:
        not_tested(f"{name} is missing; install {package}")
    return found


def attempt(*command, cwd=None, stderr=subprocess.PIPE, **variables):
    """A variable of None is removed from the environment."""
    environment = os.environ | {"PATH": PATH} | variables
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        check=False,
    )


def run(*command, **options):
    """The output of a command that must succeed, with its stderr unless `stderr` is given."""
    result = attempt(*command, **{"stderr": subprocess.STDOUT} | options)
    output = result.stdout.decode(errors="replace")
    if result.returncode != 0:
        line, errors = " ".join(map(str, command)), (result.stderr or b"").decode(errors="replace")
        pytest.fail(f"{line} exited with {result.returncode}\n{output}{errors}", pytrace=False)
    return output


def stdout_of(*command, **options):
    return run(*command, stderr=subprocess.PIPE, **options)


@contextlib.contextmanager
def alone_in(folder):
    """Several test processes may want the same build."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make(folder, *targets):
    jobs = os.cpu_count() or 1
    run(tool("cmake", "cmake"), "--build", folder, "--parallel", jobs, "--target", "all", *targets)


def cmake_build(source, name, *options, targets=()):
    """Builds in build/`name`, which is kept for the next run, or at an absolute path."""
    tool("ninja", "ninja-build")
    folder = ROOT / "build" / name
    with alone_in(folder):
        run(tool("cmake", "cmake"), "-S", source, "-B", folder, "-G", "Ninja", *options)
        _make(folder, *targets)
    return folder


def build(name, *options):
    """The library and its C++ tests once more, with other options."""
    usual = ("-DKAPITSA_TESTS=ON", "-DKAPITSA_WERROR=ON")
    return cmake_build(ROOT, name, *usual, *options, targets=["kapitsa_tests"])


def native_build(*targets):
    """The build that make installed the package from, with these further targets."""
    folder = ROOT / "build" / "native"
    with alone_in(folder):
        _make(folder, *targets)
    return folder
