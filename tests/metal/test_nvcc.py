"""What nvcc shows without a GPU: register pressure, and that the GPU rig still compiles."""

import pytest

from support.building import ROOT, run, tool
from support.cuda import Tiles, compile_shaders, toolkit

pytestmark = pytest.mark.skipif(toolkit() is None, reason="it needs nvcc; pip install --group gpu")

# Every file, and the variants that matter most.
UNITS = r"\w+|product\.q4(g64)?|attention\.attend_(128|256|512)"
# The most bytes that a kernel may spill, a little above what nvcc 13.0 gives. Others spill none.
SPILLS = {
    "attend_256": 352,
    "product_q4_8": 48,
    "product_q4_32": 80,
    "product_q4g64_8": 32,
    "product_q4g64_32": 512,
}


def test_kernels_spill_little_within_128_registers():
    _, usage = compile_shaders("registers", Tiles.COUNTED, only=UNITS)
    print("| Kernel | Registers | Bytes spilled | Bytes of stack |\n|---|--:|--:|--:|")
    for kernel, counts in sorted(usage.items()):
        print("|", " | ".join(map(str, (kernel, *counts))), "|")
    assert {*SPILLS, "attend_128", "attend_512", "accept_path"} <= usage.keys()
    assert max(counts.registers for counts in usage.values()) <= 128
    over = {name: own.spilled for name, own in usage.items() if own.spilled > SPILLS.get(name, 0)}
    assert over == {}


def test_the_rigs_own_sources_compile(tmp_path):
    """Linking it takes too long for every change, so that is left to make test-gpu."""
    sources = sorted((ROOT / "tests" / "gpu").glob("*.cpp"))
    (tmp_path / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    includes = [f"-I{ROOT / name}" for name in ("", "csrc", "csrc/include", "tests/cpp")]
    includes.append(f"-isystem{toolkit() / 'include'}")
    run(tool("c++", "g++"), "-std=c++20", "-fsyntax-only", *includes, tmp_path / "all.cpp")
