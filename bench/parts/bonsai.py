"""Ternary Bonsai's passes beside llama.cpp, on the same file of random weights."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from harness import passes, random_models
from harness.results import Table
from harness.setting import Setting

# An eighth of the 27B's layers, and of its vocabulary, so that the head keeps its share of a pass.
_SHAPE = random_models.Shape(
    "Bonsai", 8, 5120, 24, 48, 17408, kv_heads=4, vocabulary=31_040, ternary=True
)
_TINY = replace(_SHAPE, name="tiny-Bonsai", layers=4, hidden=1024, feed_forward=1024, vocabulary=64)


def measure(setting: Setting) -> Iterator[Table]:
    shape, sizes = setting.size(_SHAPE, _TINY), (1, 8)
    runtime = setting.load(path := random_models.file(shape, setting.llama.models))
    turns = [passes.rows_ms(setting, runtime, file, sizes) for file in (path, None, None)]
    rows = []
    for size, *times in zip(sizes, *turns, strict=True):
        beside, theirs = times[0]
        rows.append([size, median(ours for ours, _ in times), passes.ratio(theirs, beside)])
    caption = f"One pass of {shape.layers} layers at the 27B's widths, from Q2_0:"
    yield Table("bonsai", caption, ["Rows", "Time, ms", "Speed over llama.cpp's"], rows)
