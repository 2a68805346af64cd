"""Qwen4 on random weights: its sparse attention and its memory."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from harness import passes, random_models, sides
from harness.results import Table
from harness.setting import Setting
from harness.timing import in_turns, median_ms
from kapitsa import _core

# Qwen4's attention, in a model whose other parts take too little time to hide it.
_SMALL = replace(random_models.QWEN4, hidden=512, vocabulary=512, table_bytes=1)
_NARROW = replace(_SMALL, name="narrow-Qwen4", experts=8, experts_used=1)


def _attention(setting: Setting) -> Table:
    runtime = setting.load(random_models.file(_NARROW, setting.llama.models), kv="q8")
    lengths, timers = setting.size((1, 2000, 2100, 20_000), (1, 40)), []
    for length in lengths:
        scorer = _core.Scorer(runtime.model, runtime.backend)
        passes.read(scorer, passes.random_ids(runtime, length))
        timers.append(partial(median_ms, partial(scorer.branch, _core.Tree([0], [-1])), 21))
    start, *later = map(median, in_turns(timers, setting.size(15, 1)))
    return Table(
        "qwen4-attention",
        "What one sparse layer adds to a token's pass, with a budget of 2,048 and 8-bit keys:",
        [f"After {length:,} tokens, ms" for length in lengths[1:]],
        [[time - start for time in later]],
    )


def _memory(setting: Setting) -> Table:
    path = random_models.file(setting.size(random_models.QWEN4, _NARROW), setting.llama.models)
    setting.load(path).close()  # so that the process below does not convert it
    tokens = setting.size(1000, 16)
    with sides.kapitsa(setting, path) as side:
        options = {"max_tokens": tokens // 2, "ignore_eos": True, "temperature": 2}
        side.child.call("reply", random.choices(range(512), k=tokens // 2), options)
        weights, _ = side.child.call("memory")
        resident = side.child.resident_bytes()
    return Table(
        "qwen4-memory",
        f"A whole process after {tokens:,} tokens, half of them its prompt:",
        ["Table, GB", "Other weights, GB", "Resident memory over those"],
        [[(path.stat().st_size - weights) / 1e9, weights / 1e9, resident / weights]],
    )


def measure(setting: Setting) -> Iterator[Table]:
    for case in setting.cases(["attention", "memory"]):
        yield (_attention if case == "attention" else _memory)(setting)
