"""Recurrent and expert layers beside llama.cpp, on the same file of random weights."""

from collections.abc import Iterator
from dataclasses import replace

from harness import passes, random_models
from harness.results import Cell, Table
from harness.setting import Setting

_SHAPES = {"Qwen3.5-0.8B": random_models.DENSE, "Hybrid with experts": random_models.MOE}
_TINY = replace(random_models.MOE, name="tiny", layers=4, hidden=256, experts=8, experts_used=2)


def measure(setting: Setting) -> Iterator[Table]:
    tokens = setting.size(8000, 64)
    rows: list[list[Cell]] = []
    for name, shape in setting.size(_SHAPES, {"Tiny": _TINY}).items():
        if not (path := setting.llama.models / f"random-{shape.name}.gguf").exists():
            random_models.write(shape, path)
        runtime = setting.load(path)
        ours, theirs = passes.prompt_speeds(setting, runtime, path, tokens)
        times = passes.rows_ms(setting, runtime, path, (1, 8))
        rows.append([name, ours, passes.ratio(ours, theirs)])
        rows[-1] += [cell for own, other in times for cell in (own, passes.ratio(other, own))]
        runtime.close()
    over = "Speed over llama.cpp's"
    yield Table(
        "hybrids",
        f"A prompt of {tokens:,} tokens, and single passes after {passes.CONTEXT}:",
        ["Shape", "Prompt, tok/s", over, "1 row, ms", over, "8 rows, ms", over],
        rows,
    )
