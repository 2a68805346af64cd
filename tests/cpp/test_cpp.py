"""Builds the C++ tests, and runs them here and on emulated processors."""

import platform
import sys

import pytest

from support.building import ROOT, build, native_build, run, tool

x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="other processors are emulated on x86 Linux only",
)


def executable(folder):
    return folder / "tests" / "cpp" / "kapitsa_tests"


def instruction_sets(*command):
    # qemu warns about features of the processor that it leaves out.
    return [line for line in run(*command, "--isas").splitlines() if not line.startswith("qemu")]


def check_suite(*command):
    assert run(*command).endswith(" passed, 0 failed\n")


def check_kernel_symbols(nm, folder, isa):
    """The linker keeps one copy of a shared symbol, and might keep one that the processor lacks."""
    objects = sorted((folder / "csrc" / "CMakeFiles" / f"kapitsa_{isa}.dir").rglob("*.o"))
    lines = run(nm, "--defined-only", "--extern-only", "--portability", *objects).splitlines()
    symbols = [line.split()[0] for line in lines if line and not line.endswith(":")]
    # Mangled, because a demangled template begins with its return type. Z marks a local name, such
    # as a lambda, and K a const member.
    own = f"7kapitsa3cpu{len(isa)}{isa}"
    assert any("kKernels" in symbol for symbol in symbols)
    foreign = [symbol for symbol in symbols if not symbol.lstrip("_ZNK").startswith(own)]
    assert [symbol for symbol in foreign if symbol != "DW.ref.__gxx_personality_v0"] == []


@pytest.fixture(scope="module")
def native():
    return native_build("kapitsa_tests")


@pytest.fixture(scope="module")
def arm():
    tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    return build("aarch64", f"-DCMAKE_TOOLCHAIN_FILE={ROOT / 'tests' / 'cpp' / 'aarch64.cmake'}")


def test_on_this_processor(native):
    check_suite(executable(native))


def test_kernels_define_symbols_only_in_their_own_namespace(native):
    x86 = platform.machine() == "x86_64"
    for isa in ["avx2", "avxvnni", "avx512bw", "avx512"] if x86 else ["neon"]:
        check_kernel_symbols(tool("nm", "binutils"), native, isa)


@pytest.mark.extended
@x86_linux
def test_cross_compiled_kernels_define_symbols_only_in_their_own_namespace(arm):
    for isa in ("neon", "i8mm"):
        check_kernel_symbols(tool("aarch64-linux-gnu-nm", "binutils-aarch64-linux-gnu"), arm, isa)


@pytest.mark.extended
@x86_linux
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("max,sve=off", ["i8mm", "neon", "portable"]),
        ("neoverse-n1", ["neon", "portable"]),
        ("cortex-a72", ["portable"]),
    ],
)
def test_on_an_emulated_arm_processor(arm, cpu, expected):
    command = [tool("qemu-aarch64", "qemu-user"), "-cpu", cpu, executable(arm)]
    assert instruction_sets(*command) == expected
    check_suite(*command)


@pytest.mark.extended
@x86_linux
@pytest.mark.parametrize(
    ("cpu", "expected"), [("Haswell", ["avx2", "portable"]), ("Nehalem", ["portable"])]
)
def test_on_an_emulated_x86_processor(native, cpu, expected):
    command = [tool("qemu-x86_64", "qemu-user"), "-cpu", cpu, executable(native)]
    assert instruction_sets(*command) == expected
    check_suite(*command)
