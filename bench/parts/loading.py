"""The time and the peak memory of a first load, which converts, and the time of the next."""

import tempfile
import time
from collections.abc import Iterator

from harness import sides
from harness.results import Table
from harness.setting import LONG, Setting, label
from kapitsa._loading import hub


def measure(setting: Setting) -> Iterator[Table]:
    hub.fetch(model := setting.model(LONG))
    found = []
    with tempfile.TemporaryDirectory() as empty:
        for _ in range(2):
            start, variables = time.perf_counter(), {"KAPITSA_HOME": empty}
            with sides.kapitsa(setting, model, variables=variables, draft="none") as side:
                found.append([*side.child.call("memory"), time.perf_counter() - start])
    (weights, peak, first_s), (_, _, next_s) = found
    yield Table(
        "loading",
        f"{label(model)} at q4 without drafters, from the start of Python, after its download:",
        ["First load, s", "Its peak memory, MB", "Peak over weights", "Next load, s"],
        [[first_s, peak / 1e6, peak / weights, next_s]],
    )
