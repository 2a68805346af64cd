"""Writes the results into the pages, between `<!-- bench: NAME -->` and `<!-- end -->`.

NAME is a part, for all of its tables, or one of `_SUMMARIES`.
"""

import json
import re
from collections import defaultdict
from typing import Any

from harness import results
from harness.results import ROOT, Entry, Results

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHART = ROOT / "docs" / "rows.svg"
BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _cell(value: Any, found: Results) -> str:
    if isinstance(value, list | tuple):
        return _cell(results.look_up(found, *value), found)
    if isinstance(value, float) and abs(value) < 99.95:
        return f"{value:.{1 if abs(value) >= 10 else 2 if abs(value) >= 0.3 else 3}f}"
    return f"{value:,.0f}" if isinstance(value, int | float) else value or ""


def table(entry: Entry, found: Results) -> str:
    rows = [entry["columns"], *([_cell(value, found) for value in row] for row in entry["rows"])]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join([entry.get("caption", ""), "", *lines]).strip()


def _origins(found: Results) -> str:
    parts: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for part, tables in found.items():
        origins = {
            n: (t["commit"], t["date"], t["processor"], t["threads"]) for n, t in tables.items()
        }
        for name, origin in origins.items():
            parts[origin].append(f"`{part}`" + f" ({name})" * (len({*origins.values()}) > 1))
    rows = [[", ".join(dict.fromkeys(names)), *origin] for origin, names in parts.items()]
    return table({"columns": ["Parts", "Commit", "Date", "Processor", "Threads"], "rows": rows}, {})


def _headline(found: Results) -> str:
    """Decoding over llama.cpp's fastest side, in each table that has our default."""
    rows = []
    for part, work in (("short", "short prompts"), ("sitting", "a long sitting")):
        for name, entry in found.get(part, {}).items():
            sides = {row[0]: dict(zip(entry["columns"], row, strict=True)) for row in entry["rows"]}
            if ours := sides.get("Kapitsa"):
                gain = "Default's decoding over it"
                peers = [s for n, s in sides.items() if n.startswith("llama.cpp") and s.get(gain)]
                peer = min(peers, key=lambda side: side[gain], default={gain: "Not timed"})
                plain = sides.get("Kapitsa, plain", {}).get(gain)
                rows.append([f"{name}, {work}", peer[gain], plain, ours["KL"], peer.get("KL")])
    columns = ["Decoding", "Times llama.cpp's speed", "Times our plain speed", "Our KL", "Its KL"]
    return table({"columns": columns, "rows": rows}, found)


def chart_data(found: Results) -> str | None:
    """The chart's file holds this as its description, which shows whether it is up to date."""
    entry = found.get("rows", {}).get("rows")
    return entry and json.dumps([row[:3] for row in entry["rows"]])


def _chart(found: Results) -> str:
    return f"![The time of a pass against its rows]({CHART.name})" if chart_data(found) else ""


def _draw(data: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows, *lines = zip(*json.loads(data), strict=True)
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, line in zip(("Kapitsa", "llama.cpp"), lines, strict=True):
        axes.plot(rows, line, marker="o", label=name)
    axes.set(xlabel="rows in a pass", ylabel="milliseconds", xticks=rows, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None, "Description": data})


_SUMMARIES = {"origins": _origins, "headline": _headline, "chart": _chart}


def filled(text: str, found: Results) -> str:
    def block(name: str) -> str:
        if name in _SUMMARIES:
            return _SUMMARIES[name](found)
        tables = [table(entry, found) for entry in found.get(name, {}).values()]
        return "\n\n".join(tables) or f"The part `{name}` has not been measured on this code."

    return BLOCK.sub(lambda match: f"{match[1]}{block(match[2])}\n{match[3]}", text)


def write() -> None:
    found = results.load()
    for page in PAGES:
        if (new := filled(old := page.read_text("utf-8"), found)) != old:
            page.write_text(new, "utf-8")
    if (data := chart_data(found)) and not (CHART.exists() and data in CHART.read_text("utf-8")):
        _draw(data)
