"""Compiles a shader for the emulation.

compile_shader.py CLANG STEM [--metered | --counted] makes STEM.so from STEM.metal.
"""

import re
import subprocess
import sys
from pathlib import Path

LANGUAGE = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant"),
    *("-D__METAL_VERSION__=310", f"-I{Path(__file__).parent / 'include'}"),
]
# Without the generic address space, every pointer must name its own, as in Metal.
STRICT = ["-Xclang", "-cl-ext=-all,+cl_khr_fp16"]
RUNNABLE = ["-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"]
MACHINE = ["-O1", "-fPIC", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off"]
CHECKS = [
    *("-Xclang", "-fsanitize=address,alignment,array-bounds,signed-integer-overflow"),
    *("-Xclang", "-fsanitize=integer-divide-by-zero", "-gline-tables-only"),
]
SCALAR = ["-O2", "-fno-vectorize", "-fno-slp-vectorize", "-S", "-emit-llvm"]
METERED = [  # see traffic.cpp
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0", "-mllvm", "-asan-stack=0"),
    *("-mllvm", "-asan-memory-access-callback-prefix=metered_"),
]


def prepared(code):
    """Makes kernels plain functions, and lists them with their threadgroup memory as in gpu.h."""
    entries, names = [], []
    for name in re.findall(r"^define .*spir_kernel void @(\w+)\(", code, re.MULTILINE):
        memory = re.findall(
            rf"^(@_ZZ\d+{name}E\w+) = internal global (.+) undef", code, re.MULTILINE
        )
        assert len(memory) <= 1, f"the emulation gives {name} only one threadgroup array"
        array = "ptr null, i64 0"
        for symbol, kind in memory:
            size = f"ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)"
            array = f"ptr {symbol}, i64 {size}"
        names.append(f'@{name}.name = private constant [{len(name) + 1} x i8] c"{name}\\00"')
        entries.append(f"%Kernel {{ptr @{name}.name, ptr @{name}, {array}}}")
    entries.append("%Kernel zeroinitializer")
    table = f"@emulated_kernels = constant [{len(entries)} x %Kernel] [{', '.join(entries)}]"
    code = code.replace("spir_kernel ", "")
    return "\n".join([code, "%Kernel = type {ptr, ptr, ptr, i64}", *names, table, ""])


def rolled(code):
    """Unrolled and inlined under the sanitizers, the products take minutes to compile."""
    code = code.replace("llvm.loop.unroll.full", "llvm.loop.unroll.disable")
    return code.replace(" alwaysinline", "")


def compile_shader(clang, stem, option=None):
    """Returns whether it worked. If not, STEM.log has the compiler's message."""
    with Path(f"{stem}.log").open("w") as log:

        def run(*arguments, code=None):
            options = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
            return subprocess.run([clang, *MACHINE, *arguments], input=code, check=True, **options)

        unoptimised = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-"]
        linked = ["-fsanitize=address", "-fsanitize-address-use-after-return=never", "-shared"]
        if option == "--metered":
            unoptimised.append("-DEMULATION_METERED")
            linked += METERED
        try:
            if option == "--counted":
                from count_instructions import counting, only_counted_kernels

                code = run(*LANGUAGE, *RUNNABLE, *unoptimised, f"{stem}.metal").stdout
                code = prepared(only_counted_kernels(code))
                code = counting(run("-x", "ir", "-", *SCALAR, "-o", "-", code=code).stdout)
                linked = ["-O0", "-shared"]
            else:
                code = run(*LANGUAGE, *RUNNABLE, *CHECKS, *unoptimised, f"{stem}.metal").stdout
                code = prepared(rolled(code))
            run("-x", "ir", "-", *linked, "-o", f"{stem}.partial", code=code)
        except subprocess.CalledProcessError:
            return False
    Path(f"{stem}.partial").replace(f"{stem}.so")
    return True


if __name__ == "__main__":
    sys.exit(0 if compile_shader(*sys.argv[1:]) else 1)
