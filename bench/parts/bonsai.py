"""Ternary Bonsai on random weights: its memory, and its passes beside 4 bits and llama.cpp."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import median
from unittest import mock

from harness import passes, random_models, sides
from harness.results import Table
from harness.setting import Setting
from harness.timing import median_ms
from kapitsa import KfBudget, Tree, _core
from kapitsa._engine.runtime import Runtime
from kapitsa._formats.tensors import Block, Tensor
from kapitsa._loading import convert
from kapitsa._models.gguf import read_gguf

# An eighth of the 27B's layers, and of its vocabulary, so that the head keeps its share of a pass.
_SHAPE = random_models.Shape(
    "Bonsai", 8, 5120, 24, 48, 17408, kv_heads=4, vocabulary=31_040, ternary=True
)
_TINY = replace(_SHAPE, name="tiny-Bonsai", layers=4, hidden=1024, feed_forward=1024, vocabulary=64)
_RIGHT = 0.8  # how often the scripted drafter's guess is


def _widened(tensor: Tensor) -> Tensor:
    def reader(rows: slice) -> Block:
        codes, scales = tensor.read(rows)
        return Block(codes + 6, scales)

    return replace(tensor, dtype="q4g64", reader=reader) if tensor.quantized_bits else tensor


def _write_as_q4(gguf: Path, out: Path) -> None:
    """The same weights and rotations in q4's type, without the 6-bit matrices of a real one."""
    checkpoint = read_gguf(gguf)
    wide = replace(checkpoint, tensors={n: _widened(t) for n, t in checkpoint.tensors.items()})
    with mock.patch.object(convert, "CALIBRATED", ""):  # they have their codes already
        convert.convert(wide, out, replace(wide.settings, quantize="none"), "to 4 bits")


def _rows_chosen(runtime: Runtime, rounds: int) -> float:
    """By a new budget, which sees only the time of each pass and the outcome."""
    budget, luck, sizes = KfBudget(), random.Random(0), []
    scorer = _core.Scorer(runtime.model, runtime.backend)
    scorer.read([0], 0)
    for _ in range(rounds):
        chain = Tree(passes.random_ids(runtime, 32), range(-1, 31))
        tree, claims = budget.prune(chain, [_RIGHT] * 32)
        hits = len(list(takewhile(lambda _: luck.random() < _RIGHT, range(1, len(tree)))))
        took = median_ms(partial(scorer.branch, _core.Tree(tree.tokens, tree.parents)), 1)
        scorer.commit(hits)
        budget.observe(tree, claims, range(hits + 1), took / 1000)
        sizes.append(len(tree))
    return median(sizes[rounds // 2 :])


def measure(setting: Setting) -> Iterator[Table]:
    shape, rounds = setting.size((_SHAPE, 60), (_TINY, 4))
    ternary = setting.load(gguf := random_models.file(shape, setting.llama.models))
    with tempfile.TemporaryDirectory() as folder:
        _write_as_q4(gguf, path := Path(folder, "q4.kap"))
        wide = setting.load(path)
    sizes = (1, 8)
    turns = [
        [passes.rows_ms(setting, ternary, file, sizes), passes.rows_ms(setting, wide, None, sizes)]
        for file in (gguf, None, None)
    ]
    rows = []
    for at, size in enumerate(sizes):
        ours, q4 = (median(turn[kind][at][0] for turn in turns) for kind in (0, 1))
        beside, theirs = turns[0][0][at]
        rows.append([size, ours, q4 / ours, passes.ratio(theirs, beside)])
    yield Table(
        "bonsai",
        f"One pass of {shape.layers} layers at the 27B's widths, from Q2_0:",
        ["Rows", "Time, ms", "Speed over q4's", "Speed over llama.cpp's"],
        rows,
    )
    chosen = [_rows_chosen(runtime, rounds) for runtime in (ternary, wide)]
    with sides.kapitsa(setting, gguf) as side:
        side.child.call("reply", list(range(60)), {"max_tokens": 16, "ignore_eos": True})
        _, peak = side.child.call("memory")
    size = gguf.stat().st_size
    yield Table(
        "bonsai-memory",
        f"A whole process that replies, and the budget's choice if {_RIGHT:.0%} of guesses hold:",
        ["File, GB", "Peak memory over the file", "Rows chosen", "Rows chosen at q4"],
        [[size / 1e9, peak / size, *chosen]],
    )
