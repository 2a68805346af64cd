"""Runs a chat template. It is a stranger's program, so its reach, time and memory are limited.

Jinja's sandbox limits its reach. A single filter or comparison can take any time or memory, and no
thread can be stopped in one, so templates are parsed and run in child processes that can be.
"""

import atexit
import contextlib
import io
import marshal
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

MOST_SECONDS: float = 2  # of processor time, so a busy machine does not count
_MOST_PROCESSES = 4
_START = (
    "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], {}, '__main__')"
)


class TemplateError(Exception):
    """What the template raised."""


class LimitError(TemplateError):
    """The template is too slow, or needs too much memory."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Subclasses go as plain values, since the child may not be able to import them."""
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        if isinstance(value, str):
            return str, (str.__str__(value),)
        plain = next((kind for kind in (list, tuple, int, float) if isinstance(value, kind)), None)
        return (plain, (plain(value),)) if plain else NotImplemented


class _Process:
    def __init__(self) -> None:
        program = str(Path(__file__).with_name("template_process.py"))
        paths = [os.path.abspath(path) for path in (program, *sys.path) if path]  # noqa: PTH100
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _START, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that Ctrl-C does not reach it
        )

    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def ask(self, job: bytes) -> tuple[str, Any]:
        assert self._child.stdin
        assert self._child.stdout
        try:
            marshal.dump((MOST_SECONDS, job), self._child.stdin)
            self._child.stdin.flush()
            outcome: tuple[str, Any] = marshal.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            if (status := self._child.wait()) == -signal.SIGPROF:
                return "limit", f"it did not finish within {MOST_SECONDS} s"
            return "limit", f"the process that ran it ended with status {status}"
        return outcome

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()


class _Pool:
    """The first process starts with the first template, and others when they are needed."""

    def __init__(self) -> None:
        self._idle: list[_Process] = []
        self.reset()

    def reset(self) -> None:
        """In a fork, this closes only its copies of the pipes: the processes are not its own."""
        self._places = threading.Semaphore(_MOST_PROCESSES)
        while process := self._take():
            process.close()

    def _take(self) -> _Process | None:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).has_ended():
                process.close()
            return process
        return None

    def start_one(self) -> None:
        """Without waiting for it. If it cannot start, the first job reports that."""
        with contextlib.suppress(OSError):
            self._idle.append(self._take() or _Process())

    def ask(self, *job: object) -> Any:
        _Pickler(pickled := io.BytesIO()).dump(job)
        with self._places:
            process, outcome = self._take() or _Process(), "limit"
            try:
                outcome, value = process.ask(pickled.getvalue())
            finally:
                if outcome == "limit":  # or an interrupt, which leaves it in the middle of a job
                    process.close()
                else:
                    self._idle.append(process)
        if outcome != "done":
            raise {"limit": LimitError, "type": TypeError, "error": TemplateError}[outcome](value)
        return value


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
atexit.register(_pool.reset)


class Sandbox:
    """Its methods may raise anything."""

    def __init__(self, source: str) -> None:
        self._source = source
        _pool.start_one()  # so that it is ready by the time that the model has loaded

    def variables(self) -> set[str]:
        return set(_pool.ask("variables", self._source))

    def render(self, variables: Mapping[str, object], seal: Callable[[str], str] = str) -> str:
        """`seal` is given the text before each word that the template removes. It is pickled."""
        return str(_pool.ask("render", self._source, variables, seal))
