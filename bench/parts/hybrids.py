"""Recurrent, expert and ternary layers beside llama.cpp, on the same file of random weights."""

from collections.abc import Iterator
from dataclasses import replace

from harness import passes, random_models
from harness.results import Cell, Table
from harness.setting import Setting

# For each case, the name of its row, its shape, and the tokens of its prompt.
_CASES = {
    "dense": ("Qwen3.5-0.8B", random_models.DENSE, 8000),
    "experts": ("Qwen3.5-35B-A3B, 12 layers of 64 experts", random_models.MOE, 8000),
    "qwen4": ("Qwen4-35B-A3B, 4 layers", random_models.QWEN4, 4000),
    "bonsai": ("Ternary Bonsai 27B, 8 layers", random_models.BONSAI, 512),
}


def _tiny(shape: random_models.Shape) -> random_models.Shape:
    small = replace(shape, name=f"tiny-{shape.name}", layers=4, hidden=1024, feed_forward=1024)
    experts, table_bytes = min(shape.experts, 8), min(shape.table_bytes, 1)
    return replace(small, vocabulary=512, experts=experts, table_bytes=table_bytes)


def measure(setting: Setting) -> Iterator[Table]:
    columns = ["Shape", "Tokens", "Prompt, tok/s", "Prompt speed-up"]
    columns += ["1 row, ms", "1-row speed-up", "8 rows, ms", "8-row speed-up"]
    for case in setting.cases(list(_CASES)):
        name, shape, tokens = _CASES[case]
        shape, tokens = setting.size((shape, tokens), (_tiny(shape), 64))
        runtime = setting.load(path := random_models.file(shape, setting.llama.models))
        ours, theirs = passes.prompt_speeds(setting, runtime, path, tokens)
        row: list[Cell] = [name, tokens, ours, ours / theirs]
        for own, other in passes.rows_ms(setting, runtime, path, (1, 8)):
            row += [own, other / own]
        runtime.close()
        caption = f"A prompt, and single passes after {passes.CONTEXT} tokens, beside llama.cpp:"
        yield Table(case, caption, columns, [row])
