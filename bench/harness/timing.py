import gc
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")


def median_ms(action: Callable[[], object], count: int) -> float:
    return 1000 * statistics.median(timeit.repeat(action, gc.enable, number=1, repeat=count))


def in_turns(sides: Sequence[Callable[[], _Result]], turns: int) -> list[list[_Result]]:
    """Each side's results. The order reverses with each turn, since a machine's speed drifts."""
    found: list[list[_Result]] = [[] for _ in sides]
    for turn in range(turns):
        for at in sorted(range(len(sides)), reverse=turn % 2 == 1):
            found[at].append(sides[at]())
    return found
