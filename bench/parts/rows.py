"""The time of a pass against its rows, which is what makes speculation pay."""

from collections.abc import Iterator

from harness import passes
from harness.llama import FASTEST
from harness.results import Table
from harness.setting import Setting, label


def measure(setting: Setting) -> Iterator[Table]:
    model, sizes = setting.model(), setting.size((1, 2, 4, 8, 16), (1, 4))
    times = passes.rows_ms(setting, setting.load(model), setting.gguf(model, FASTEST), sizes)
    yield Table(
        "rows",
        f"One pass of {label(model)} after {passes.CONTEXT} tokens, at q4 and on a pure Q4_0:",
        ["Rows", "Kapitsa, ms", "llama.cpp, ms"],
        [[rows, *pair] for rows, pair in zip(sizes, times, strict=True)],
    )
