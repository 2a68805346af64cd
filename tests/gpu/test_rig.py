"""On an NVIDIA GPU, through make test-gpu, which also runs tests/metal/test_generation.py there."""

import shutil
from subprocess import STDOUT

import pytest

from support.building import attempt, not_tested
from support.cuda import Tiles, compile_shaders, toolkit
from support.gpu_rig import Rig, gpu_architecture

PASSED = " passed, 0 failed\n"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);  // the sums are complete"


@pytest.fixture(scope="module")
def rig():
    return Rig.build()


def test_the_self_test_and_the_operation_suite_pass(rig):
    printed = rig.run(rig.folder / "metal_tests")
    assert "ok    the_whole_self_test_passes" in printed
    assert printed.endswith(PASSED)


def sanitized(kernels, rig, check):
    """The exit status and the output of the short self-test."""
    name = "compute-sanitizer"
    program = shutil.which(name, path=toolkit() / "bin") or shutil.which(name)
    if program is None:
        not_tested(f"{name} is missing; pip install --group gpu")
    command = [program, "--tool", check, "--error-exitcode", 1, rig.folder / "metal_tests"]
    result = attempt(*command, "a_short_self_test", stderr=STDOUT, KAPITSA_RIG_KERNELS=kernels)
    return result.returncode, result.stdout.decode(errors="replace")


@pytest.mark.parametrize("check", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(rig, check):
    status, printed = sanitized(rig.kernels, rig, check)
    assert status == 0, printed
    assert PASSED in printed
    assert " SUMMARY: 0 " in printed


def test_the_sanitizer_finds_a_missing_barrier(rig, tmp_path):
    for kernel in rig.kernels.glob("*.cubin"):
        shutil.copy(kernel, tmp_path)
    compile_shaders(tmp_path, Tiles.CALLED, gpu_architecture(), r"product\.q4g64", BARRIER)
    status, printed = sanitized(tmp_path, rig, "racecheck")
    assert status != 0
    assert "Race reported" in printed
    assert "product.q4g64.cu" in printed
