"""The budget's choice of tree size against fixed sizes, after short prompts and a long one."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from harness import long_work, sides
from harness.results import Cell, Table
from harness.setting import LONG, Setting, label

_SIZES = (3, 4, 6, 8)


def _speeds(
    setting: Setting, model: str, talks: Sequence[sides.Conversation], **loading: Any
) -> list[Cell]:
    """Each size has an engine of its own, since an engine drafts from its past replies."""
    wanted = {
        str(n): sides.kapitsa(setting, model, {"rows": n}, **loading) for n in (*_SIZES, None)
    }
    with sides.warmed_up(setting, wanted) as ready:
        turns = sides.converse(ready, talks, setting.size(64, 3))
    sides.require_same_text(*turns.values())
    *fixed, chosen = (sides.mean_speed(turns[name]) for name in wanted)
    return [chosen / speed for speed in fixed]


def _long(setting: Setting, model: str) -> list[Cell]:
    """The prompt is read once, and the others take it from the disk."""
    opening, questions = long_work.chat(setting.tokenizer(model), long_work.context(setting))
    with tempfile.TemporaryDirectory() as folder:
        with sides.kapitsa(setting, model, cache_dir=folder) as first:
            first.answer([*opening, {"role": "user", "content": questions[0]}], 1)
            first.child.call("close")
        return _speeds(setting, model, [(opening, questions)], cache_dir=folder)


def measure(setting: Setting) -> Iterator[Table]:
    columns = ["Work", *(f"{n} rows" for n in _SIZES)]
    for case in setting.cases(["short", "long"]):
        if case == "short":
            model, work = setting.model(), "short prompts"
            speeds = _speeds(setting, model, sides.short_talks(setting))
        else:
            model, work = setting.model(LONG), "a long chat"
            speeds = _long(setting, model)
        row = [f"{label(model)}, {work}", *speeds]
        yield Table(case, "The budget's speed over that of fixed trees:", columns, [row])
