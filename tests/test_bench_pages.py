"""The published figures are those of the results file."""

import pytest

import run
from harness import pages, results
from harness.results import Reference, Table

STALE = "run `.venv/bin/python bench/run.py --pages`"
ORIGIN = {"commit": "abc1234", "date": "2027-01-02", "processor": "Z80", "threads": 2}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FILE", tmp_path / "results.json")
    results.FILE.write_text("{}")
    return lambda part, table: results.save(part, table.name, table.entry() | ORIGIN)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_a_page_shows_the_results_file(page):
    text = page.read_text()
    assert text == pages.filled(text, results.load()), STALE


def test_the_chart_shows_the_results_file():
    assert pages.chart_data(results.load()) in pages.CHART.read_text(), STALE


def test_each_part_has_one_place_and_each_result_a_part():
    places = [m[2] for page in pages.PAGES for m in pages.BLOCK.finditer(page.read_text())]
    assert sorted(places) == sorted([*run.PARTS, "headline"])
    assert set(results.load()) <= set(run.PARTS)


def test_a_table_replaces_only_its_namesake(save):
    for part, name, value in [("a", "x", 1), ("a", "y", 2), ("b", "x", 3), ("a", "x", 4)]:
        save(part, Table(name, "", ["Side", "ms"], [["ours", value]]))
    found = results.load()
    values = [results.look_up(found, *key, "ours", "ms") for key in ("ax", "ay", "bx", "by")]
    assert values == [4, 2, 3, None]


def test_a_new_table_joins_those_of_its_model(save):
    for name in ("B, q8", "A, q8", "B, q4"):
        save("a", Table(name, "", ["ms"], [[1]]))
    assert list(results.load()["a"]) == ["B, q8", "B, q4", "A, q8"]


def test_a_block_is_rewritten_and_follows_its_references(save):
    kl = Reference("b", "x", "q4", "KL")
    save("a", Table("x", "Speed:", ["Side", "s", "n", "KL"], [["ours", 12.345, 8000, kl]]))
    save("b", Table("x", "", ["Weights", "KL"], [["q4", 0.04321]]))
    table = "Speed:\n\n| Side | s | n | KL |\n|---|---|---|---|\n| ours | 12.3 | 8,000 | 0.043 |"
    page = "Before\n<!-- bench: a -->\n{}\n<!-- end -->\nAfter"
    assert pages.filled(page.format("old"), results.load()) == page.format(table)
