"""engine_clock.py FILE (-m MODULE | SCRIPT) [ARGUMENTS] runs a program that uses Kapitsa.

FILE holds two doubles: the moment when the model was loaded, and the seconds in the engine's steps
so far. Those leave out a grammar's work, which the steps call. The engine is timed within the very
request that the client times, since the difference of two runs would drown in the machine's drift.
"""

import mmap
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kapitsa import _core
from kapitsa._chat.reply.constraint import ReplyConstraint
from kapitsa._engine.runtime import Runtime


def _watch(owner: type, name: str, report: Callable[[float], None]) -> None:
    method = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.monotonic()
        result = method(*arguments, **options)
        report(time.monotonic() - start)
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    with Path(sys.argv[1]).open("r+b") as file:
        clock = memoryview(mmap.mmap(file.fileno(), 16)).cast("d")
    _watch(Runtime, "__init__", lambda _: clock.__setitem__(0, time.monotonic()))
    _watch(_core.Engine, "step", lambda seconds: clock.__setitem__(1, clock[1] + seconds))
    for name in ("advance", "mask", "look_ahead", "expect"):
        _watch(ReplyConstraint, name, lambda seconds: clock.__setitem__(1, clock[1] - seconds))
    is_module = sys.argv[2] == "-m"
    del sys.argv[: 2 + is_module]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
