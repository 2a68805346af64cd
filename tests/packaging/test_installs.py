"""A wheel from the sdist, and pip from a git URL, each work in an environment of their own."""

import os
import platform
import sys
import tarfile
import tomllib
import zipfile

import pytest

import kapitsa
from support.building import ROOT, attempt, cmake_build, run, stdout_of, tool
from support.checkpoints import IDS

PROMPT = "the tree of guesses"
APART = {"PYTHONPATH": None}


def pip(folder, *arguments):
    return run(sys.executable, "-m", "pip", "--quiet", *arguments, cwd=folder, **APART)


def pip_that_builds(folder, *arguments):
    """The build is isolated, but has the paths and flags of the others, so ccache serves it."""
    pybind11 = stdout_of(sys.executable, "-m", "pybind11", "--cmakedir").strip()
    settings = ("build-dir=build/wheel", f"cmake.define.pybind11_DIR={pybind11}")
    settings += ("cmake.define.KAPITSA_WERROR=ON",)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", os.environ.get("CXX", "c++"))
        for name in ("TMPDIR", "CCACHE_BASEDIR"):
            patch.setenv(name, str(folder))
        pip(folder, *arguments, *(f"--config-settings={setting}" for setting in settings))


def empty_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    return folder / "env" / "bin"


def answer(programs, tiny, folder, *launcher):
    """From a checkpoint to a reply, with a cache of its own."""
    command = (*launcher, programs / "python", programs / "kapitsa", "run", tiny, PROMPT)
    text = stdout_of(*command, "--max-tokens=24", cwd=folder, KAPITSA_HOME=folder / "home", **APART)
    return text.removesuffix("\n")


def expected(tiny):
    messages = [{"role": "user", "content": PROMPT}]
    return kapitsa.load(tiny).generate(messages, max_tokens=24).text.removesuffix("\n")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    script = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, folder, cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip_that_builds(folder, "wheel", "--no-deps", "--no-cache-dir", sdist)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from-wheel")
    programs = empty_environment(folder)
    pip(folder, "--python", programs / "python", "install", "--no-compile", wheel)
    return programs


def test_the_sdist_holds_no_build_output(sdist):
    with tarfile.open(sdist) as archive:
        names = archive.getnames()
    assert [name for name in names if name.endswith((".so", ".o", ".a", ".pyc"))] == []


def test_the_wheel_is_typed_whole_and_of_the_projects_version(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    package = ROOT / "python"
    sources = [path for path in (package / "kapitsa").rglob("*") if path.is_file()]
    wanted = {str(p.relative_to(package)) for p in sources if p.suffix not in (".pyc", ".so")}
    assert wanted | {"kapitsa/py.typed", "kapitsa/_core.pyi"} <= names
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version == kapitsa.__version__
    assert {name.split("/")[0] for name in names} == {"kapitsa", f"kapitsa-{version}.dist-info"}


def test_the_wheel_answers_without_torch(programs, tiny, tmp_path):
    assert b"No module named" in attempt(programs / "python", "-c", "import torch", **APART).stderr
    assert answer(programs, tiny, tmp_path) == expected(tiny)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="other processors are emulated on x86 Linux only",
)
def test_the_wheel_answers_on_a_processor_without_avx2(programs, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would bind numpy to the real one
    text = answer(programs, tiny, tmp_path, tool("qemu-x86_64", "qemu-user"), "-cpu", "Nehalem")
    monkeypatch.setenv("KAPITSA_ISA", "portable")
    assert text == expected(tiny)


def test_the_wheel_provides_the_cmake_package(programs, tiny, tmp_path):
    package = stdout_of(programs / "kapitsa", "--cmake-dir", **APART).strip()
    assert package.startswith(str(programs.parent))
    folder = cmake_build(
        ROOT / "examples" / "embed", tmp_path / "embed", f"-Dkapitsa_DIR={package}"
    )
    run(programs / "kapitsa", "convert", tiny, tmp_path / "model.kap", **APART)
    reply = kapitsa.load(tiny).generate(IDS, max_tokens=32, ignore_eos=True)
    assert stdout_of(folder / "embed", tmp_path / "model.kap", *IDS) == reply.text + "\n"


def test_pip_installs_from_a_git_url(tiny, tmp_path):
    repository, git = tmp_path / "kapitsa.git", tool("git", "git")
    run(git, "init", "--quiet", "--bare", repository)
    snapshot = (git, f"--git-dir={repository}", f"--work-tree={ROOT}")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(*snapshot, "add", "--all", cwd=ROOT)
    run(
        *snapshot, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT
    )

    programs = empty_environment(tmp_path)
    url = f"git+{repository.as_uri()}"
    pip_that_builds(tmp_path, "--python", programs / "python", "install", "--no-compile", url)
    assert answer(programs, tiny, tmp_path) == expected(tiny)
