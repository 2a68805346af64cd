import shutil

import pytest

from kapitsa._core import format_size
from kapitsa._loading.writing import locked
from support.checkpoints import IDS
from support.llms import load


def files_in(home):
    return sorted(path.name for path in home.rglob("*") if path.is_file())


@pytest.fixture
def llm(tiny, tmp_path, home):
    """Leaves the models "first" and "second" in the cache, and a budget."""
    load(shutil.copytree(tiny, tmp_path / "first"), quantize="q4")
    llm = load(shutil.copytree(tiny, tmp_path / "second"), quantize="q8", draft="context")
    llm.generate(IDS * 3, max_tokens=64, ignore_eos=True)
    return llm


def test_an_empty_cache_is_no_error_and_is_not_created(kapitsa_command, home):
    assert kapitsa_command("cache").out == f"nothing is stored in {home}\n"
    assert kapitsa_command("cache", "clear").out == f"freed 0 B in {home}\n"
    assert not home.exists()


def test_it_lists_each_item_with_its_size(kapitsa_command, home, llm):
    lines = kapitsa_command("cache").out.splitlines()
    assert [line.split()[0] for line in lines[2:-1]] == ["first", "second", "budgets", "kv"]
    assert "q4" in lines[2]
    assert lines[2].endswith(format_size(next(home.rglob("first-*")).stat().st_size))
    total = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    assert lines[-1] == f"{format_size(total)} in {home}"


def test_it_clears_by_name_and_refuses_an_unknown_one(kapitsa_command, home, llm):
    before = files_in(home)
    kapitsa_command("cache", "clear", "first", "third").assert_fails_with("for third")
    assert files_in(home) == before
    assert kapitsa_command("cache", "clear", "someone/first").status == 0
    assert files_in(home) == [name for name in before if not name.startswith("first")] != before


def test_a_model_with_a_long_name_is_cleared_by_it(kapitsa_command, home, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / ("long name " * 10))
    load(folder)
    assert files_in(home)
    assert kapitsa_command("cache", "clear", folder).status == 0
    assert files_in(home) == []


def test_clearing_spares_the_users_files_and_a_loaded_model(kapitsa_command, home, llm):
    before = llm.logits(IDS)
    lookalike = "look-q8-0123456789ab.kap"
    for name in ("notes.txt", "models/mine.kap", "budgets/holiday.txt", f"models/{lookalike}"):
        (home / name).write_text("mine")
    killed = next(home.rglob("first-*"))
    killed.rename(f"{killed}.partial")
    killed.with_suffix(".kap.lock").touch()
    assert "unfinished" in kapitsa_command("cache", "list", "first").out
    assert kapitsa_command("cache", "clear").status == 0
    assert files_in(home) == ["holiday.txt", lookalike, "mine.kap", "notes.txt"]
    assert (llm.logits(IDS) == before).all()


def test_a_conversion_in_progress_is_left_alone(kapitsa_command, home, llm):
    path = next(home.rglob("first-*"))
    with locked(path):
        assert "kept first" in kapitsa_command("cache", "clear").err
    assert files_in(home) == [path.name]
