"""The time and the peak memory of a first load, which converts, and the time of the next."""

import tempfile
import time
from collections.abc import Iterator

from harness import sides
from harness.results import Cell, Table
from harness.setting import LONG, Setting, label
from kapitsa._loading import hub


def _row(setting: Setting, model: str, release: bool) -> list[Cell]:
    found = []
    with tempfile.TemporaryDirectory() as empty:
        for _ in range(2):
            start, variables = time.perf_counter(), {"KAPITSA_HOME": empty}
            with sides.kapitsa(setting, model, None, release, variables, draft="none") as side:
                found.append([*side.child.call("memory"), time.perf_counter() - start])
    (weights, peak, first_s), (_, _, next_s) = found
    return ["The release" if release else "Kapitsa", first_s, peak / 1e6, peak / weights, next_s]


def measure(setting: Setting) -> Iterator[Table]:
    hub.fetch(model := setting.model(LONG))
    yield Table(
        "loading",
        f"{label(model)} at q4 without drafters, from the start of Python, after its download:",
        ["Side", "First load, s", "Its peak memory, MB", "Peak over weights", "Next load, s"],
        [_row(setting, model, release) for release in (False, True)[: 1 + bool(setting.release)]],
    )
