"""Programs outside the project find kapitsa::kapitsa, and write the text that Python does."""

import re

import pytest

from support.building import ROOT, SYSTEM_LIBRARIES, attempt, cmake_build, run, stdout_of, tool
from support.checkpoints import IDS
from support.llms import load

STRICT = "-Wall -Wextra -Wpedantic -Werror"


def built(example, prefix, folder):
    options = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT}")
    options += (f"-DCMAKE_CXX_FLAGS={STRICT}", "--no-warn-unused-cli")
    return cmake_build(ROOT / "examples" / example, folder, *options) / example


@pytest.fixture(scope="module")
def embed(prefix, tmp_path_factory):
    return built("embed", prefix, tmp_path_factory.mktemp("embed"))


@pytest.fixture(scope="module")
def c_host(prefix, tmp_path_factory):
    return built("c_host", prefix, tmp_path_factory.mktemp("c_host"))


def test_only_the_public_headers_are_installed(prefix):
    headers = sorted(str(path.relative_to(prefix)) for path in prefix.rglob("*.h"))
    assert headers == [f"include/kapitsa/{name}.h" for name in ("error", "kapitsa", "llm", "tree")]
    for path in prefix.rglob("*.cmake"):
        assert str(ROOT) not in path.read_text()


def test_embed_prints_32_greedy_tokens(embed, model_file):
    reply = load(model_file, quantize="auto").generate(IDS, max_tokens=32, ignore_eos=True)
    assert stdout_of(embed, model_file, *IDS) == reply.text + "\n"


def test_c_host_streams_from_a_pair_and_cancels(c_host, model_file):
    result = attempt(c_host, "--draft", model_file, model_file, *IDS)
    count, drafted = map(int, re.findall(rb"\d+", result.stderr))
    assert (result.returncode, 32 <= count < 32 + 64, drafted > 0) == (0, True, True)
    reply = load(model_file, quantize="auto").generate(IDS, max_tokens=count + 1)
    assert reply.finish_reason == "length"
    text = result.stdout.decode(errors="replace").removesuffix("\n")
    assert len(text) > 16
    assert reply.text.startswith(text)


@pytest.mark.parametrize("program", ["embed", "c_host"])
def test_bad_arguments_get_a_line_and_a_status(embed, c_host, program, model_file):
    program = {"embed": embed, "c_host": c_host}[program]
    for arguments, status, cause in [
        ((), 2, "usage"),
        (("missing.kap", 1), 1, "cannot open missing.kap"),
        ((program, 1), 1, "is not a Kapitsa model file"),
        ((model_file, "1x"), 1, "token id"),
        ((model_file, 99999), 1, "99999 is out of range"),
    ]:
        result = attempt(program, *arguments)
        assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (status, b"", 1)
        assert cause in result.stderr.decode()


@pytest.mark.extended
def test_a_subdirectory_gives_the_target_and_keeps_the_rest_to_itself(model_file, tmp_path):
    options = (f"-DKAPITSA_SOURCE={ROOT}", "-DKAPITSA_WERROR=ON")
    folder = cmake_build(ROOT / "tests" / "c_api" / "parent", "parent", *options)
    (token,) = load(model_file, quantize="auto").tokenize(" the")
    assert re.fullmatch(r" the\|cpu-\w+-1t", run(folder / "host", model_file, token))
    assert "-1 is out of range" in run(folder / "host", model_file, -1)

    assert "Python" not in (folder / "CMakeCache.txt").read_text().replace("Python module", "")
    run(tool("cmake", "cmake"), "--install", folder, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


def test_the_manuals_examples_compile_and_agree(prefix, model_file, tmp_path):
    page = (ROOT / "docs" / "c-api.md").read_text()
    (library,) = prefix.rglob("libkapitsa.a")
    (tmp_path / "model.kap").symlink_to(model_file)
    (tmp_path / "draft.kap").symlink_to(model_file)
    expected = load(model_file, quantize="auto").generate([57, 88, 260], max_tokens=64).text
    for language, standard in (("cpp", "c++20"), ("c", "c99")):
        (source,) = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
        (tmp_path / f"main.{language}").write_text(source)
        flags = (f"-std={standard}", *STRICT.split(), f"-I{prefix / 'include'}")
        run(tool("cc", "gcc"), *flags, "-c", f"main.{language}", cwd=tmp_path)
        run(tool("c++", "g++"), "main.o", library, *SYSTEM_LIBRARIES, "-o", "main", cwd=tmp_path)
        assert stdout_of(tmp_path / "main", cwd=tmp_path) == expected
