"""Refuses what Apple's compiler would, as far as clang and a few rules can tell."""

import re
import runpy
import subprocess

import pytest

from support.building import ROOT
from support.emulation import COMPILER, clang

FLAGS = runpy.run_path(str(COMPILER))
SHADERS = sorted((ROOT / "metal").glob("*.metal"))
WARNINGS = [
    *("-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter", "-Wno-unused-const-variable"),
    "-Wpre-c++17-compat",  # Metal 3 is based on C++14
]
SIGNATURE = [
    ("__constant", "buffer 0"),
    ("uint3", "threadgroup_position_in_grid"),
    ("ushort", "simdgroup_index_in_threadgroup"),
    ("ushort", "thread_index_in_simdgroup"),
]
# Metal can copy a struct in a thread's memory, and OpenCL without its generic space cannot.
LEGAL = re.compile("no matching constructor for initialization of '(KfPath|Choices)'")
# Keywords of Metal that OpenCL would take as names.
RESERVED = r"\b(?:vertex|fragment|threadgroup_imageblock|ray_data|object_data)\b"
BANNED_NODES = {
    r"LambdaExpr|GotoStmt|CXXNewExpr|CXXThrowExpr|CXXTryStmt": "a construct that Metal lacks",
    r"(CStyle|CXXFunctional|CXXStatic)CastExpr .*ext_vector_type.*<BitCast>": "a vector cast",
    r"-(public|private|protected) '": "inheritance",
    r"'[^']*\blong long\b": "long long",
}


def compile_with(path, *options):
    includes = [f"-I{folder}" for folder in (ROOT, ROOT / "csrc", ROOT / "csrc" / "include")]
    command = [clang(), *FLAGS["LANGUAGE"], *includes, "-fsyntax-only", *options, path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def own_text(path):
    """The shader and the project's headers that it includes, without comments."""
    text = re.sub(r"//.*", "", path.read_text())
    headers = [ROOT / name for name in re.findall(r'#include "(metal/.+)"', text)]
    return text + "".join(map(own_text, headers))


def problems(path):
    messages = compile_with(path, *FLAGS["STRICT"], *WARNINGS).stderr.splitlines()
    found = [
        line
        for line in messages
        if re.search(" (error|warning): ", line) and not LEGAL.search(line)
    ]
    dumped = compile_with(path, *FLAGS["RUNNABLE"], "-Xclang", "-ast-dump")
    found += [line for line in dumped.stderr.splitlines() if " error: " in line]
    tree = dumped.stdout[dumped.stdout.index("NamespaceDecl") :]
    found += [what for pattern, what in BANNED_NODES.items() if re.search(pattern, tree)]

    for function in re.split(r"\n(?=[|`]-)", tree):
        own = re.match(r"..FunctionDecl (\w+)", function)
        if own and re.search(rf"DeclRefExpr .* Function {own[1]}", function):
            found.append("recursion")
        if own and "OpenCLKernelAttr" in function:
            parameters = re.findall(
                r"ParmVarDecl .*? '(?:__private )?(\w+).*\n.*AnnotateAttr .* \"(.+)\"", function
            )
            if parameters != SIGNATURE or function.count("-ParmVarDecl") != len(SIGNATURE):
                found.append("a kernel's signature")

    # OpenCL takes a pointer without an address space to be a thread's, and a literal to be a float.
    text = own_text(path)
    for declaration in re.findall(r"[(,;{}<]\s*([\w\s]*\w(?:<\w+>)?[*&]) ?\w*\s*[,)=;>\[]", text):
        if not re.search(r"\b(device|constant|thread|threadgroup)\b", declaration):
            found.append(f"no address space in {declaration.strip()}")
    found += [f"the keyword {word}" for word in re.findall(RESERVED, text)]
    return found + [f"the double {number}" for number in re.findall(r"\b\d+\.\d+\b", text)]


@pytest.mark.parametrize("path", SHADERS, ids=lambda path: path.name)
def test_the_shader_is_clean(path):
    assert problems(path) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("float f(device float* p) { thread float* q = p; return *q; }", "cannot initialize"),
        ("float f(const float* p) { return *p; }", "no address space in const float*"),
        ("void f(RowsView& rows) {}", "no address space in RowsView&"),
        ("double f();", "double"),
        ("int f(int fragment) { return fragment; }", "the keyword fragment"),
        ("float f(float x) { return x * 0.5; }", "the double 0.5"),
        ("int f(int x) { return x > 0 ? f(x - 1) : 0; }", "recursion"),
        ("int f() { return [] { return 1; }(); }", "a construct that Metal lacks"),
        ("float4 f(uint4 u) { return (float4)u; }", "a vector cast"),
        ("struct Wide : RowsView {};", "inheritance"),
        ("int f(uint x) { return min(x, 1); }", "ambiguous"),
        ("void f() { if constexpr (true) {} }", "before C++17"),
        ("kernel void f(constant CapArguments& args [[buffer(1)]]) {}", "a kernel's signature"),
    ],
)
def test_the_lint_refuses(tmp_path, code, expected):
    (tmp_path / "bad.metal").write_text(f'#include "metal/common.h"\n{code}\n')
    assert expected in "\n".join(problems(tmp_path / "bad.metal"))
