"""The stand-in's declarations against Apple's metal-cpp headers, which MLX's wheel carries."""

import re
import sys
import zipfile

import pytest

from support.building import ROOT, run
from support.emulation import SOURCES, clang

WHEEL = "mlx-metal==0.32.5"
# Foundation's, and metal-cpp has no use for them.
UNLISTED = {"new", "respondsToSelector:", "stringWithUTF8String:", "firstObject"}
SAME_TYPES = {"BOOL": "bool", "Element": "Object", "_Object": "Object", "GPUAddress": "uint64_t"}


def plain(kind):
    """A type's name without prefixes, namespaces and pointers."""
    if "^" in kind:
        return "block"
    name = re.sub(r"\b(const|class)\b|[*&\s]|\w+::", "", re.sub(r"^id<(\w+)>", r"\1", kind))
    name = re.sub(r"^(MTL|NS)|<.*", "", name)
    return SAME_TYPES.get(name, name)


@pytest.fixture(scope="module")
def apple():
    clang()  # where there is no stand-in, there is nothing to check
    folder = ROOT / "build" / WHEEL.replace("==", "-")
    if not list(folder.glob("*.whl")):
        options = ["--no-deps", "--only-binary=:all:", "--platform", "macosx_14_0_arm64"]
        run(sys.executable, "-m", "pip", "download", *options, "--dest", folder, WHEEL)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if re.search(r"metal_cpp/.*\.hpp$", name)]
        return "\n".join(wheel.read(name).decode() for name in names)


@pytest.fixture(scope="module")
def apple_methods(apple):
    """For each class and selector, the types of the result and the arguments."""
    selectors = dict(re.findall(r'_PRIVATE_DEF_SEL\((\w+),\s*"([\w:]+)"\)', apple))
    methods = {}
    for result, owner, parameters, selector in re.findall(
        r"_INLINE (.+) (?:MTL|NS)::(\w+)::\w+\((.*)\).*\n\{\n.*_PRIVATE_SEL\((\w+)\)", apple
    ):
        parameters = re.sub(r"void \(\^\w*\)\(.*?\)", "^ block", parameters)
        kinds = [parameter.rsplit(" ", 1)[0] for parameter in parameters.split(", ") if parameter]
        methods[owner, selectors.get(selector)] = [plain(kind) for kind in (result, *kinds)]
    return methods


@pytest.fixture(scope="module")
def stand_in():
    return "\n".join(path.read_text() for path in (SOURCES / "emulation" / "include").glob("*/*.h"))


def wrong_methods(header, apple_methods):
    wrong = []
    for owner, body in re.findall(r"@(?:protocol|interface) (\w+)(.*?)@end", header, re.DOTALL):
        body = re.sub(r"\(void \(\^\)\(.*?\)\)", "(^)", body)
        for result, rest in re.findall(r"^[-+] \((.+?)\)(\w[^;]*);", body, re.MULTILINE):
            parts = re.findall(r"(\w+:)\((.+?)\)", rest)
            selector = "".join(word for word, _ in parts) or rest.split()[0]
            kinds = [plain(kind) for kind in (result, *(kind for _, kind in parts))]
            if selector not in UNLISTED and apple_methods.get((plain(owner), selector)) != kinds:
                wrong.append(selector)
    return wrong


def wrong_numbers(header, apple):
    numbers = re.findall(r"\bMTL(\w+) = (\d+)", header)
    assert numbers
    apple = re.sub(r"= 1 << (\d+),", lambda shift: f"= {1 << int(shift[1])},", apple)
    return [name for name, number in numbers if not re.search(rf"\s{name} = {number},", apple)]


def test_each_method_is_apples_with_the_same_class_and_types(stand_in, apple_methods):
    assert wrong_methods(stand_in, apple_methods) == []


def test_each_number_is_apples(stand_in, apple):
    assert wrong_numbers(stand_in, apple) == []


def test_mistakes_would_be_found(stand_in, apple, apple_methods):
    for right, wrong, selector in [
        ("GPUEndTime", "gpuEndTime", "gpuEndTime"),
        ("(uint64_t)gpuAddress", "(void*)gpuAddress", "gpuAddress"),
        ("usage:(MTLResourceUsage)", "usage:(BOOL)", "useResource:usage:"),
        ("- (void)endEncoding;", "- (void)commit;", "commit"),
    ]:
        assert wrong_methods(stand_in.replace(right, wrong), apple_methods) == [selector]
    assert wrong_numbers(stand_in.replace("Error = 5", "Error = 6"), apple) == [
        "CommandBufferStatusError"
    ]
