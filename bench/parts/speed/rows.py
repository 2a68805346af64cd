"""The time of a pass against its rows, with each instruction set that this processor runs."""

import os
import statistics
from collections import defaultdict
from unittest import mock

from kapitsa import _core
from kapitsa._cli.table import format_table
from parts.speed.passes import random_ids, tree_ms
from parts.speed.setting import Result, Setting

_ROWS = (1, 2, 4, 8, 16)
_CONTEXT = 100
_TURNS = 9


def measure(setting: Setting) -> list[Result]:
    scorers = {}
    for isa in [name for name in _core.cpu_isas() if name != "portable"] or ["portable"]:
        with mock.patch.dict(os.environ, KAPITSA_ISA=isa):
            runtime = setting.load()
        scorers[isa] = _core.Scorer(runtime.model, runtime.backend)
        scorers[isa].read(random_ids(_CONTEXT), 0)

    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _ in range(_TURNS):
        for isa, scorer in scorers.items():
            for rows in _ROWS:
                times[isa, rows].append(tree_ms(scorer, rows, 1))
    table = [[isa, *(f"{statistics.median(times[isa, n]):.0f}" for n in _ROWS)] for isa in scorers]
    print(format_table([["ms for rows", *map(str, _ROWS)], *table]), end="\n\n")
    return [
        Result.mean(
            f"{isa}: the time of {rows} rows over that of one",
            (many / one for many, one in zip(times[isa, rows], times[isa, 1], strict=True)),
        )
        for isa in scorers
        for rows in (8, 16)
    ]
