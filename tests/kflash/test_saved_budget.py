"""What the budget learns outlives the process, for the same set-up only."""

import random

import pytest

from kapitsa import _core
from kapitsa._engine import budget_store
from support.drafters import Scripted
from support.llms import PROMPT, engine_of, load
from support.tiny import make_model, save_model

FRESH = _core.Budget().save()


def learned(llm):
    return engine_of(llm).budget.save()


def teach(llm):
    llm.generate(PROMPT, max_tokens=60, rows=6, ignore_eos=True)
    assert learned(llm) != FRESH
    return learned(llm)


def named(name):
    drafter = Scripted()
    drafter.name = name
    return drafter


def test_it_is_restored_for_the_same_set_up_only(tiny, home, tmp_path, monkeypatch):
    state = teach(load(tiny, "context"))
    assert learned(load(tiny, "context")) == state

    other = save_model(tmp_path / "other", make_model(seed=1))
    assert learned(load(other, "context")) == FRESH
    assert learned(load(tiny, "context", quantize="q8")) == FRESH
    assert learned(load(tiny, "context", threads=2)) == FRESH
    assert learned(load(tiny, other)) == FRESH
    assert learned(load(tiny, ["context", other])) == FRESH
    monkeypatch.setattr(_core, "VERSION", "99.0")
    assert learned(load(tiny, "context")) == FRESH


def test_each_instruction_set_has_its_own(tiny, home, monkeypatch):
    for isa in _core.cpu_isas():
        monkeypatch.setenv("KAPITSA_ISA", isa)
        llm = load(tiny, "context", device="cpu")
        assert learned(llm) == FRESH
        teach(llm)


def test_a_python_drafters_is_kept_only_under_its_name(tiny, home):
    teach(load(tiny, Scripted()))
    assert not list(home.glob("budgets/*"))
    state = teach(load(tiny, named("mine")))
    assert learned(load(tiny, named("mine"))) == state
    assert learned(load(tiny, named("yours"))) == FRESH


def test_a_stream_that_is_closed_early_still_saves(tiny, home):
    llm = load(tiny, "context")
    stream = llm.stream(PROMPT, rows=6, ignore_eos=True)
    for _ in range(20):
        next(stream)
    stream.close()
    state = learned(llm)  # closing does not wait for the worker, and this does
    assert learned(load(tiny, "context")) == state != FRESH


def test_a_stream_that_nobody_reads_does_not_put_off_saving(tiny, home):
    llm = load(tiny, "context")
    paused = llm.stream(PROMPT, max_tokens=60, ignore_eos=True)
    next(paused)
    llm.generate(PROMPT, max_tokens=20, rows=4, ignore_eos=True)
    assert learned(load(tiny, "context")) != FRESH


@pytest.mark.parametrize(("seconds", "writes"), [(3600, 1), (0, 5)])
def test_a_batch_saves_at_its_end_and_now_and_then(tiny, home, monkeypatch, seconds, writes):
    written = []
    monkeypatch.setattr(budget_store, "_SECONDS_BETWEEN_SAVES", seconds)
    monkeypatch.setattr(budget_store, "write_whole", lambda _, state: written.append(state))
    llm = load(tiny, "context")
    llm.generate_batch([PROMPT] * 5, max_tokens=20, rows=4, ignore_eos=True)
    assert (len(written), written[-1]) == (writes, learned(llm))


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda state: b"", id="empty"),
        pytest.param(lambda state: state[:-1], id="truncated"),
        pytest.param(lambda state: state + b"\0", id="extended"),
        pytest.param(lambda state: state[:99] + bytes([state[99] ^ 4]) + state[100:], id="flipped"),
        pytest.param(lambda state: random.Random(0).randbytes(len(state)), id="garbage"),
    ],
)
def test_a_damaged_file_starts_afresh_and_is_replaced(tiny, home, damage):
    state = teach(load(tiny, "context"))
    (path,) = home.glob("budgets/*")
    path.write_bytes(damage(state))
    llm = load(tiny, "context")
    assert learned(llm) == FRESH
    assert teach(llm) == path.read_bytes()


def test_no_flipped_bit_or_truncation_goes_unnoticed(tiny, home):
    state, budget = teach(load(tiny, "context")), _core.Budget()
    for at in range(len(state)):
        assert not budget.load(state[:at])
        assert not budget.load(state[:at] + bytes([state[at] ^ 1 << at % 8]) + state[at + 1 :])
    assert budget.save() == FRESH


def test_a_directory_in_the_files_place_does_no_harm(tiny, home):
    teach(load(tiny, "context"))
    (path,) = home.glob("budgets/*")
    path.unlink()
    path.mkdir()
    llm = load(tiny, "context")
    assert learned(llm) == FRESH
    teach(llm)
    assert list(home.glob("budgets/*")) == [path]
