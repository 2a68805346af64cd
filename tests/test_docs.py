"""The manual's examples run, and the folders keep the order that it states."""

import re

import pytest

from support.building import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks).replace("SmolLM2-1.7B", "SmolLM2-135M"), {})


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
