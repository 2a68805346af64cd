"""Qwen4 on random weights: its passes beside llama.cpp, its sparse attention, and its memory."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from harness import passes, random_models
from harness.processes import run
from harness.results import Table
from harness.setting import Setting
from harness.timing import in_turns, median_ms
from kapitsa import _core

# A tenth of 35B-A3B's layers, and of its vocabulary, so that the head keeps its share of a pass.
_SHAPE = replace(
    random_models.MOE, name="Qwen4", layers=4, experts=256, vocabulary=24_832, table_bytes=4 * 10**9
)
# The same attention, in a model whose other parts take too little time to hide it.
_NARROW = replace(
    _SHAPE,
    name="narrow-Qwen4",
    hidden=512,
    experts=8,
    experts_used=1,
    vocabulary=512,
    table_bytes=1,
)
_MEMORY = """
import random, re, sys, kapitsa
llm = kapitsa.load(sys.argv[1], threads=int(sys.argv[2]), device="cpu")
half = int(sys.argv[3]) // 2
llm.generate(random.choices(range(512), k=half), max_tokens=half, ignore_eos=True, temperature=2)
print(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _file(setting: Setting, shape: random_models.Shape) -> Path:
    if not (path := setting.llama.models / f"random-{shape.name}.gguf").exists():
        random_models.write(shape, path)
    return path


def _speed(setting: Setting, path: Path) -> Table:
    tokens, runtime = setting.size(4000, 64), setting.load(path)
    ours, theirs = passes.prompt_speeds(setting, runtime, path, tokens)
    times = passes.rows_ms(setting, runtime, path, (1, 8))
    runtime.close()
    over = "Speed over llama.cpp's"
    cells = [cell for own, other in times for cell in (own, passes.ratio(other, own))]
    return Table(
        "qwen4",
        f"4 layers in Q4_0: a prompt of {tokens:,} tokens, and passes after {passes.CONTEXT}:",
        ["Prompt, tok/s", over, "1 row, ms", over, "8 rows, ms", over],
        [[ours, passes.ratio(ours, theirs), *cells]],
    )


def _attention(setting: Setting) -> Table:
    runtime = setting.load(_file(setting, _NARROW), kv="q8")
    lengths, sides = setting.size((1, 2000, 2100, 20_000), (1, 40)), []
    for length in lengths:
        scorer, ids = (
            _core.Scorer(runtime.model, runtime.backend),
            passes.random_ids(runtime, length),
        )
        for first in range(0, length, scorer.chunk_size()):
            scorer.read(ids[first : first + scorer.chunk_size()], 0)
        sides.append(partial(median_ms, partial(scorer.branch, _core.Tree([0], [-1])), 21))
    start, *later = map(median, in_turns(sides, setting.size(15, 1)))
    return Table(
        "qwen4-attention",
        "What one sparse layer adds to a token's pass, with a budget of 2,048 and 8-bit keys:",
        [f"After {length:,} tokens, ms" for length in lengths[1:]],
        [[time - start for time in later]],
    )


def _memory(setting: Setting, path: Path) -> Table:
    tokens, runtime = setting.size(1000, 16), setting.load(path)
    weights = runtime.model.weight_bytes
    runtime.close()
    resident = 1024 * int(run(sys.executable, "-c", _MEMORY, path, setting.threads, tokens))
    return Table(
        "qwen4-memory",
        f"A whole process after {tokens:,} tokens, half of them its prompt:",
        ["Table, GB", "Other weights, GB", "Resident memory over those"],
        [[(path.stat().st_size - weights) / 1e9, weights / 1e9, resident / weights]],
    )


def measure(setting: Setting) -> Iterator[Table]:
    for case in setting.cases(["speed", "attention", "memory"]):
        if case == "attention":
            yield _attention(setting)
        else:
            path = _file(setting, setting.size(_SHAPE, _NARROW))
            yield (_speed if case == "speed" else _memory)(setting, path)
