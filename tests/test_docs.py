"""The manual's examples run, what it names exists, and the folders keep the order it states."""

import re

import pytest

from support.building import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks).replace("SmolLM2-1.7B", "SmolLM2-135M"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
