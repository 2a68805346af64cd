"""The manual's examples run, what it names exists, and the folders keep the order it states."""

import inspect
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

import kapitsa
from kapitsa._engine.request import OPTION_NAMES
from support.building import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADDRESS = "http://127.0.0.1:8000"

# The command as the examples call it, with short replies, a free port, and a user for the chat.
KAPITSA = f"""
kapitsa() {{
  local command=({shlex.quote(sys.executable)} -m kapitsa "$@")
  case $1 in
    serve) exec "${{command[@]}}" --port 0 ;;
    chat) echo "Name a river." | "${{command[@]}}" --max-tokens 8 ;;
    run | batch | explain | bench | check) "${{command[@]}}" --max-tokens 8 ;;
    *) "${{command[@]}}" ;;
  esac
}}
"""


def shell(block):
    return ["bash", "-e", "-o", "pipefail", "-c", KAPITSA + block]


@contextmanager
def serving(block):
    """Gives the server's address."""
    with subprocess.Popen(shell(block), stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr:
                log += line
                if started := re.search(r"serving .* at (\S+)", line):
                    break
            else:
                pytest.fail(f"the server did not start:\n{log}")
            yield started[1]
        finally:
            server.kill()


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/python.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    """In their order, on a smaller model. Installing is left to tests/packaging/."""
    text = (ROOT / page).read_text().replace("SmolLM2-1.7B", "SmolLM2-135M")
    blocks = re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)
    blocks = [(language, block) for language, block in blocks if "bin/activate" not in block]
    assert blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("KAPITSA_API_KEY", raising=False)
    names, address = {}, None
    with ExitStack() as servers:
        for language, block in blocks:
            if language == "python":
                exec(block.replace(ADDRESS, address) if ADDRESS in block else block, names)
            elif block.startswith("kapitsa serve"):
                address = servers.enter_context(serving(block))
            else:
                assert run(*shell(block)).strip()


def test_the_docstrings_describe_every_option():
    """The manual leaves these lists to them."""

    def described(function):
        labels = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(function), re.MULTILINE)
        return {name for label in labels for name in label.split(", ") if " " not in name}

    assert described(kapitsa.LLM.generate) == set(OPTION_NAMES)
    assert described(kapitsa.load) == set(inspect.signature(kapitsa.load).parameters)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("bench", "csrc", "examples", "metal", "python", "tests")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:py|pyi|h|cpp)|(?:\w+/)+)`", page.read_text())
    ours = {name.rstrip("/") for name in named} - {"build"}
    assert [name for name in ours if not any(file.endswith(f"/{name}") for file in files)] == []


def test_a_folder_includes_only_those_below_it():
    order = [
        "kapitsa",
        "base",
        "kflash",
        "backend",
        "cache",
        "model",
        "draft",
        "engine",
        "api",
        "bindings",
    ]
    sources = [path for folder in order[1:] for path in (ROOT / "csrc" / folder).rglob("*.*")]
    assert sources
    for path in sources:
        own = order.index(path.relative_to(ROOT / "csrc").parts[0])
        included = re.findall(r'#include "(?!metal/)(\w+)/', path.read_text())
        assert [folder for folder in included if order.index(folder) > own] == [], path
