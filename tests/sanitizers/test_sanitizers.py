"""The C++ tests and the fuzzers under ASan and UBSan, and the thread pool under TSan."""

import re
import sys
from pathlib import Path

import pytest

from support.building import ROOT, build, not_tested, run, tool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sanitizers run on Linux only")


# libFuzzer takes its memory from a peak that a child inherits, which here is the test run's. So
# the limit is put on allocations instead.
MEMORY = ("-rss_limit_mb=0", "-malloc_limit_mb=2048")


@pytest.fixture(scope="module")
def clang():
    compiler = tool("clang++-19", "clang-19")
    resources = Path(run(compiler, "-print-resource-dir").strip())
    if not any(resources.glob("lib/*/libclang_rt.fuzzer*")):
        not_tested("Clang's sanitizer libraries are missing; install libclang-rt-19-dev")
    return compiler


@pytest.fixture(scope="module")
def programs(clang):
    return build("sanitize", f"-DCMAKE_CXX_COMPILER={clang}", "-DKAPITSA_SANITIZE=ON") / "tests"


def test_the_cpp_tests(programs):
    assert run(programs / "cpp" / "kapitsa_tests").endswith(" passed, 0 failed\n")


def test_a_short_run_of_the_tree_fuzzer(programs, tmp_path):
    output = run(programs / "fuzz" / "fuzz_tree", "-seed=1", "-runs=20000", *MEMORY, cwd=tmp_path)
    assert "Done 20000 runs" in output


def test_a_short_run_of_the_file_fuzzer_reaches_every_kind_of_reply(programs, tmp_path):
    options = ("-seed=1", "-runs=1000", "-max_len=131072", *MEMORY)
    output = run(programs / "fuzz" / "fuzz_native_file", *options, cwd=tmp_path)
    counts = re.search(r"replies: (\d+) from models, (\d+) with MTP heads, (\d+) with", output)
    assert min(map(int, counts.groups())) > 0


def test_the_files_that_once_broke_a_rule(programs):
    files = sorted((ROOT / "tests" / "fuzz" / "cases").glob("*.kap"))
    assert files
    output = run(programs / "fuzz" / "fuzz_native_file", *MEMORY, *files)
    assert output.count("Executed ") == len(files)


def test_the_thread_pool_has_no_races(clang, tmp_path):
    flags = ("-std=c++20", "-O1", "-gline-tables-only", "-fsanitize=thread")
    csrc, program = ROOT / "csrc", tmp_path / "races"
    pool = csrc / "backend" / "cpu" / "thread_pool.cpp"
    base = (csrc / "base" / "numa.cpp", csrc / "base" / "limits.cpp")
    sources = (Path(__file__).with_name("thread_pool_races.cpp"), pool, *base)
    run(clang, *flags, f"-I{csrc}", f"-I{csrc / 'include'}", *sources, "-o", program)
    assert "9 threads" in run(program, TSAN_OPTIONS="halt_on_error=1")
