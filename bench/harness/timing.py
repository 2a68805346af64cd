import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")


def median_ms(action: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def in_turns(sides: Sequence[Callable[[], _Result]], turns: int) -> list[list[_Result]]:
    """Each side's results. The order reverses with each turn, since a machine's speed drifts."""
    found: list[list[_Result]] = [[] for _ in sides]
    for turn in range(turns):
        for at in sorted(range(len(sides)), reverse=turn % 2 == 1):
            found[at].append(sides[at]())
    return found
