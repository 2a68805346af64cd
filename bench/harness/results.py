"""The results file: tables by part and name, each with its commit, date and processor."""

import datetime
import json
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.processes import run
from kapitsa._base.whole_files import write_whole

ROOT = Path(__file__).resolve().parents[2]
FILE = ROOT / "docs" / "performance.json"

Entry = dict[str, Any]  # a table as it is stored
Results = dict[str, dict[str, Entry]]


class Reference(NamedTuple):
    """A cell that shows one of another table, so that the figure is stored once."""

    part: str
    table: str
    row: str  # its first cell
    column: str


Cell = str | int | float | Reference | None


@dataclass(frozen=True)
class Table:
    name: str  # it replaces the part's earlier table of this name
    caption: str  # a sentence that names the model and the sizes
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def entry(self) -> Entry:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"each row of {self.name} needs {len(self.columns)} cells")
        rows = [[float(f"{c:.4g}") if isinstance(c, float) else c for c in r] for r in self.rows]
        return {"caption": self.caption, "columns": list(self.columns), "rows": rows}


def _processor() -> str:
    if platform.system() == "Darwin":
        return run("sysctl", "-n", "machdep.cpu.brand_string").strip()
    # A virtual machine may give several generations one name.
    text = Path("/proc/cpuinfo").read_text()
    named = re.search(r"cpu family\s*: (\d+).*?model name\s*: ([^\n]*)", text, re.DOTALL)
    return f"{named[2]}, family {named[1]}" if named else platform.machine()


def origin(threads: int) -> Entry:
    changed = run("git", "status", "--porcelain", "bench", "csrc", "metal", "python", cwd=ROOT)
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT)[:7] + (" with changes" if changed else "")
    date = datetime.date.today().isoformat()
    return {"commit": commit, "date": date, "processor": _processor(), "threads": threads}


def load() -> Results:
    found: Results = json.loads(FILE.read_text("utf-8"))
    return found


def save(part: str, name: str, entry: Entry) -> None:
    found = load()
    tables = found.get(part, {}) | {name: entry}
    # A new "MODEL, CASE" goes with the others of its model.
    models = [each.partition(",")[0] for each in tables]
    found[part] = dict(sorted(tables.items(), key=lambda t: models.index(t[0].partition(",")[0])))
    text = json.dumps(dict(sorted(found.items())), indent=1)
    # A line for each row, and one for the columns.
    text = re.sub(r'\n {5,}|\n {4}(?=[]"])|(?<=")\n {3}(?=])', " ", text)
    write_whole(FILE, f"{text}\n".encode())


def look_up(found: Results, part: str, table: str, row: str, column: str) -> Any:
    """None for what has not been measured."""
    entry = found.get(part, {}).get(table, {"columns": [], "rows": []})
    rows = {cells[0]: dict(zip(entry["columns"], cells, strict=True)) for cells in entry["rows"]}
    return rows.get(row, {}).get(column)
