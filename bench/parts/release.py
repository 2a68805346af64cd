"""This code against another installation, which --release names."""

import random
import sys
from collections.abc import Iterator
from functools import partial
from statistics import median

from harness import passes, sides
from harness.results import Cell, Table
from harness.setting import LONG, USUAL, Setting, label
from harness.timing import in_turns


def _prompt_s(side: sides.Side, tokens: int) -> float:
    options = {"max_tokens": 1, "speculate": False}
    ids = random.choices(range(100, 30_000), k=tokens)
    return sides.Turn(*side.child.call("reply", ids, options)).prompt_s


def _pass_ms(side: sides.Side, rows: int) -> float:
    return float(median(side.child.call("pass_ms", passes.CONTEXT // 2, rows)))


def measure(setting: Setting) -> Iterator[Table]:
    if setting.release is None:
        print("release: nothing to compare with, since --release is not given", file=sys.stderr)
        return
    tokens, count = setting.size((512, 5), (16, 1))
    timers = [partial(_prompt_s, tokens=tokens), *(partial(_pass_ms, rows=n) for n in (1, 16))]
    for model in setting.models(USUAL, LONG):
        row: list[Cell] = [label(model)]
        wanted = {
            name: sides.kapitsa(setting, model, release=name == "old") for name in ("new", "old")
        }
        with sides.warmed_up(setting, wanted) as ready:
            for timer in timers:
                new, old = in_turns([partial(timer, side) for side in ready.values()], count)
                row.append(median(before / now for now, before in zip(new, old, strict=True)))
            turns = sides.converse(ready, sides.short_talks(setting), setting.size(96, 4))
        row.append(sides.mean_speed(turns["new"]) / sides.mean_speed(turns["old"]))
        columns = ["Model", f"Prompt of {tokens}", "Pass of 1 row", "Of 16 rows", "Decoding"]
        yield Table(label(model), "Speed over the last release's, both at q4:", columns, [row])
