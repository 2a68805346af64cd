"""On an NVIDIA GPU, through make test-gpu, which also runs tests/metal/test_generation.py there."""

import shutil

import pytest

from support.building import not_tested
from support.cuda import toolkit
from support.gpu_rig import Rig

PASSED = " passed, 0 failed\n"


@pytest.fixture(scope="module")
def rig():
    return Rig.build()


def test_the_self_test_and_the_operation_suite_pass(rig):
    printed = rig.run(rig.folder / "metal_tests")
    assert "ok    the_whole_self_test_passes" in printed
    assert printed.endswith(PASSED)


@pytest.mark.parametrize("check", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(rig, check):
    name = "compute-sanitizer"
    program = shutil.which(name, path=toolkit() / "bin") or shutil.which(name)
    if program is None:
        not_tested(f"{name} is missing; pip install --group gpu")
    options = ["--tool", check, "--error-exitcode", 1]
    printed = rig.run(program, *options, rig.folder / "metal_tests", "a_short_self_test")
    assert PASSED in printed
    assert " SUMMARY: 0 " in printed
