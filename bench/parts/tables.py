"""The time and the memory of `kapitsa batch` on a table, against its rows."""

import csv
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness.processes import run
from harness.results import Table
from harness.setting import Setting

_TINY = Path(__file__).parents[2] / "tests" / "samples" / "version-2.kap"
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# A small process starts the job, since a child's peak includes the size of its parent.
_PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(setting: Setting) -> Iterator[Table]:
    yield Table(
        "tables",
        "`kapitsa batch` on a table, with a tiny random model and one token a reply:",
        ["Rows", "Seconds", "Peak memory, MB"],
        [[rows, *_job(rows)] for rows in setting.size((10_000, 100_000), (100, 1000))],
    )


def _job(rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.csv"), Path(folder, "out.csv")
        with source.open("w") as file:
            file.write("city,country,note\n")
            file.writelines(f"town {n},land {n % 200},{'a note ' * 20}\n" for n in range(rows))
        flags = ["--prompt=Is {city} in {country}?", "--max-tokens=1", "--threads=1", "--quiet"]
        command = (sys.executable, "-m", "kapitsa", "batch", _TINY, source, out, *flags)
        start = time.perf_counter()
        peak = int(run(sys.executable, "-c", _PEAK_OF_CHILD, *command))
        seconds = time.perf_counter() - start
        with out.open(encoding="utf-8", newline="") as file:
            if sum(1 for _ in csv.reader(file)) != 1 + rows:
                sys.exit("kapitsa batch lost rows")
    return seconds, peak * _RSS_UNIT / 1e6
