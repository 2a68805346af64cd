"""Writes the results into the pages, between `<!-- bench: NAME -->` and `<!-- end -->`.

NAME is a part, for all of its tables, or "headline".
"""

import json
import re
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from harness import results
from harness.results import ROOT, Entry, Results

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CHART = ROOT / "docs" / "rows.svg"
BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADLINES = (  # a part, its work, and the column of the ratio
    ("short", "decoding after short prompts", "Our decoding speed-up"),
    ("long_chat", "decoding in a long chat", "Our decoding speed-up"),
    ("long_chat", "the whole of that chat", "Our overall speed-up"),
)


def _cell(value: Any, found: Results) -> str:
    if isinstance(value, list | tuple):
        return _cell(results.look_up(found, *value), found)
    if isinstance(value, float) and abs(value) < 99.95:
        return f"{value:.{1 if abs(value) >= 9.995 else 2 if abs(value) >= 0.3 else 3}f}"
    return f"{value:,.0f}" if isinstance(value, int | float) else value or ""


def table(entry: Entry, found: Results) -> str:
    rows = [entry["columns"], *([_cell(value, found) for value in row] for row in entry["rows"])]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join([entry.get("caption", ""), "", *lines]).strip()


def _tables(entries: Iterable[Entry], found: Results) -> str:
    """Those with the same caption and columns join, so that a row can be measured by itself."""
    joined: dict[tuple[str, ...], Entry] = {}
    for entry in entries:
        key = (entry["caption"], *entry["columns"])
        joined.setdefault(key, entry | {"rows": []})["rows"] += entry["rows"]
    return "\n\n".join(table(entry, found) for entry in joined.values())


def _headline(found: Results) -> str:
    """Our default over llama.cpp's fastest side."""
    rows = []
    for part, work, ratio in _HEADLINES:
        for model, entry in found.get(part, {}).items():
            sides = {row[0]: dict(zip(entry["columns"], row, strict=True)) for row in entry["rows"]}
            if ours := sides.get("Kapitsa"):
                peers = [side for name, side in sides.items() if name.startswith("llama.cpp")]
                peer = min(peers, key=itemgetter(ratio), default={ratio: "Not timed"})
                plain = sides.get("Kapitsa, plain", {}).get(ratio)
                rows.append([f"{model}, {work}", peer[ratio], plain, ours["KL"], peer.get("KL")])
    columns = ["Work", "Speed-up over llama.cpp", "Over our plain decoding", "Our KL", "Its KL"]
    return table({"columns": columns, "rows": rows}, found)


def chart_data(found: Results) -> str:
    """The chart's file holds this as its description, which shows whether it is up to date."""
    return json.dumps(found["rows"]["rows"]["rows"])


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


def filled(text: str, found: Results) -> str:
    def block(name: str) -> str:
        if name == "headline":
            return _headline(found)
        return _tables(found.get(name, {}).values(), found) or "This has not been measured."

    return BLOCK.sub(lambda match: f"{match[1]}{block(match[2])}\n{match[3]}", text)


def write() -> None:
    found = results.load()
    for page in PAGES:
        if (new := filled(old := page.read_text("utf-8"), found)) != old:
            page.write_text(new, "utf-8")
    if (data := chart_data(found)) not in CHART.read_text("utf-8"):
        _draw(data)
