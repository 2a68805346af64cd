"""The budget's choice against fixed sizes, and against a drafter that is never right.

It takes the first prompt of each category, since every size needs an engine of its own.
"""

from collections.abc import Sequence

import kapitsa
from kapitsa._cli.bench.comparison import warmed_up
from kapitsa._engine.request import Options
from parts.speed.setting import GREEDY, Result, Setting, Sides, fastest, ratio

_SIZES = (3, 4, 6, 8)


class AlwaysWrong(kapitsa.Drafter):
    """Sure of a token that no reply has."""

    def propose(self, context: Sequence[int], path: Sequence[int]) -> list[tuple[int, float]]:
        return [(3, 0.9)]


def measure(setting: Setting) -> list[Result]:
    prompts = list({prompt.category: prompt for prompt in reversed(setting.prompts)}.values())[::-1]
    default, wrong = setting.load("auto"), setting.load(AlwaysWrong())
    sides = Sides(setting.max_tokens)
    shapes: dict[bool, list[str]] = {False: [], True: []}
    for rows in _SIZES:
        for unbranched, names in shapes.items():
            options: Options = GREEDY | {"rows": rows, "chain": unbranched}
            names.append(f"{'chain' if unbranched else 'tree'} of {rows}")
            sides.add(names[-1], warmed_up(default, options), options)
    sides.add("the budget's choice", warmed_up(default, GREEDY), GREEDY)
    sides.add("plain", wrong, GREEDY | {"speculate": False})
    sides.add("always wrong", warmed_up(wrong, GREEDY), GREEDY)
    speeds = sides.run(default, prompts)

    tree, chain = (fastest(speeds, names) for names in shapes.values())
    best = fastest(speeds, [tree, chain])
    return [
        ratio("An always-wrong drafter over plain", speeds, "always wrong", "plain"),
        ratio(
            f"The budget over the best fixed size, a {best}", speeds, "the budget's choice", best
        ),
        ratio(f"The best {tree} over the best {chain}", speeds, tree, chain),
    ]
