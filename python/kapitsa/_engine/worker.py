"""The one thread that touches an engine.

Everyone else puts commands on its queue, and gets outputs through a callback. Python raises
KeyboardInterrupt in the main thread only, so Ctrl-C cannot land in the middle of a step or of this
bookkeeping. The queues are SimpleQueues, whose `put` cannot be interrupted and may be called by the
garbage collector.
"""

import atexit
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from kapitsa import _core
from kapitsa._base import forks
from kapitsa._base.errors import KapitsaError

T = TypeVar("T")


class Prefilled(NamedTuple):
    """How far a prompt has been read."""

    tokens: int
    cached: int  # of those
    ms: float  # that the others took


Delivery = _core.Output | Prefilled | BaseException

# More than the engine runs at once. Each sequence in it takes memory, and time in every step.
_MOST_ADMITTED = 2 * _core.MOST_RUNNING
_GATHERED_TOKENS = 64  # of a reply that is not streamed
_TURN_SECONDS = 0.05  # far longer than a pool goes on spinning after its last step
_EXIT_SECONDS = 10  # that the end of the program waits for a step


def closed_error() -> KapitsaError:
    return KapitsaError("the LLM has been closed")


@dataclass(eq=False)
class Task:
    """One request, from `submit` to its last output, its error or `cancel`."""

    request: _core.Request
    deliver: Callable[[Delivery], object] = id  # called on the worker's thread
    # A lazy task asks for no step between an output and `resume`. It still joins others' passes.
    lazy: bool = False
    # Each output wakes its reader, which then keeps the GIL and a core from the next step. So if
    # nobody watches the reply grow, its tokens after the first come many at a time.
    streamed: bool = True
    withheld: int = 0  # tokens that it has made since its latest output
    wants_step: bool = True
    prefilled: int | None = None  # tokens, while it is to be told of each further chunk
    sequence: int | None = None
    added: float = 0.0
    delivered: float = 0.0  # when its latest tokens left the engine


class Worker:
    def __init__(
        self, engine: _core.Engine, on_end: Callable[[_core.Engine, _core.Request, bool], None]
    ) -> None:
        self.engine = engine
        self.cache_bytes = 0  # after the latest command or step, for any thread to read
        # Held while it uses the cores. Engines that share them are given one `Turns`.
        self.turns: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._on_end = on_end
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._admitted: dict[int, Task] = {}
        self._last_caller: int | None = None  # the thread that is ending the program
        self._closed = False
        self._start()
        _workers.add(self)

    def submit(self, tasks: Sequence[Task]) -> None:
        """They join the engine together."""
        self._ask(partial(self._enqueue, tasks))

    def resume(self, task: Task) -> None:
        self._ask(partial(setattr, task, "wants_step", True))

    def cancel(self, task: Task) -> None:
        """Takes effect after the step in progress. It never waits."""
        self._commands.put(partial(self._remove, task))

    def call(self, action: Callable[..., T], *arguments: object) -> T:
        """For any other use of the engine or its backend. It goes before further steps."""
        outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def run() -> None:
            try:
                if self._closed:
                    raise closed_error()
                with self.turns:
                    outcome.put((action(*arguments), None))
            except BaseException as error:
                outcome.put((None, error))

        self._ask(run)
        result: T
        result, error = outcome.get()
        if error is not None:
            raise error
        return result

    def limit_memory(self, size: int) -> None:
        """From the next step on. It never waits."""

        def limit() -> None:
            if not self._closed:
                self.engine.memory_limit = size

        self._commands.put(limit)

    def close(self) -> None:
        """Returns when the engine is freed. Every task and call, now or later, gets an error."""
        done = threading.Event()
        self._ask(self._close)
        self._ask(done.set)
        done.wait()

    def stop(self) -> None:
        _workers.discard(self)
        self._commands.put(None)
        if not self._is_current():
            self._thread.join(_EXIT_SECONDS)

    def _is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def _ask(self, command: Callable[[], object]) -> None:
        if self._is_current():
            raise KapitsaError("an LLM cannot be used from inside one of its own rounds")
        if self._last_caller not in (None, threading.get_ident()):
            raise SystemExit  # which ends a thread in silence
        self._commands.put(command)

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="kapitsa-engine", daemon=True)
        self._thread.start()

    # The rest runs on the worker's thread.

    def _run(self) -> None:
        while True:
            if self._may_step():
                self._take_turn()
            elif command := self._commands.get():
                command()
                del command  # which may hold a request, or a large result
            else:
                return
            self.cache_bytes = 0 if self._closed else self.engine.cache_bytes

    def _may_step(self) -> bool:
        return self._commands.empty() and any(task.wants_step for task in self._tasks())

    def _take_turn(self) -> None:
        with self.turns:
            end = time.monotonic() + _TURN_SECONDS
            self._step()
            while self._may_step() and time.monotonic() < end:
                self._step()

    def _enqueue(self, tasks: Sequence[Task]) -> None:
        self._waiting.extend(tasks)
        while self._closed and self._waiting:
            self._waiting.popleft().deliver(closed_error())

    def _close(self) -> None:
        if not self._closed:
            for task in list(self._tasks()):
                self._deliver(task, closed_error())
            self._closed = True
            del self.engine

    def _tasks(self) -> Iterator[Task]:
        return itertools.chain(self._admitted.values(), self._waiting)

    def _step(self) -> None:
        while self._waiting and len(self._admitted) < _MOST_ADMITTED:
            self._admit(self._waiting.popleft())
        try:
            self.engine.step()
        except BaseException as error:  # a drafter or a constraint may raise anything
            for sequence in self.engine.failed() or list(self._admitted):
                self._deliver(self._admitted[sequence], error)
        for sequence in self.engine.ready():
            task = self._admitted[sequence]
            tokens, ended = self.engine.pending(sequence)
            if task.delivered and not (task.streamed or ended or tokens >= _GATHERED_TOKENS):
                task.withheld = tokens
                continue
            try:
                item: _core.Output | BaseException = self.engine.take(sequence)
                task.withheld = 0
            except Exception as error:  # such as a lack of memory, which must not end this thread
                item = error
            self._deliver(task, item)
        for sequence, task in self._admitted.items():
            if task.prefilled is not None:
                now = Prefilled(*self.engine.prefilled(sequence))
                if now.tokens > task.prefilled:
                    task.prefilled = now.tokens
                    task.deliver(now)

    def _admit(self, task: Task) -> None:
        task.added = time.perf_counter()
        try:
            task.sequence = self.engine.add(task.request)
        except BaseException as error:
            task.deliver(error)
        else:
            self._admitted[task.sequence] = task

    def _deliver(self, task: Task, item: _core.Output | BaseException) -> None:
        task.delivered, task.wants_step = time.perf_counter(), not task.lazy
        task.prefilled = None
        if isinstance(item, BaseException) or item.finish_reason is not None:
            self._remove(task)  # first, so that its owner finds the engine at rest
        task.deliver(item)

    def _remove(self, task: Task) -> None:
        if task.sequence is None:
            with contextlib.suppress(ValueError):
                self._waiting.remove(task)
        elif self._admitted.pop(task.sequence, None):
            self.engine.cancel(task.sequence)
            others_run = any(other.wants_step for other in self._admitted.values())
            self._on_end(self.engine, task.request, others_run)

    def _abandon_others(self) -> None:
        """Their threads are gone, or may not go on. A lazy task may still be read by this one."""
        for task in list(self._tasks()):
            task.wants_step = False
            if not task.lazy:
                self._remove(task)

    # These three are for the end of the program and for a fork.

    def shut_out_others(self) -> None:
        """Python ends a daemon thread where it next takes the GIL. Inside a Python drafter or
        constraint, that unwinds the round and aborts the process. So the exit waits for the step in
        progress, and lets no other thread ask for one."""
        self._last_caller, halted = threading.get_ident(), threading.Event()
        self._commands.put(self._abandon_others)
        self._commands.put(halted.set)
        halted.wait(_EXIT_SECONDS)

    def hold(self, release: threading.Event) -> None:
        """Returns when the worker is between two steps, where it stays until `release`."""
        held, process = threading.Event(), os.getpid()

        def wait() -> None:
            held.set()
            if os.getpid() == process:  # another thread's fork may have copied this command
                release.wait()

        if not self._is_current():
            self._commands.put(wait)
            held.wait()

    def restart_in_child(self) -> None:
        if not self._is_current():
            self._commands.put(self._abandon_others)
            self._start()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_fork = threading.local()


def _before_fork() -> None:
    _fork.held, _fork.release = contextlib.ExitStack(), threading.Event()
    for worker in list(_workers):
        worker.hold(_fork.release)
    forks.hold_all(_fork.held)  # last, since a drafter may tokenize in the middle of a step


def _in_parent() -> None:
    _fork.held.close()
    _fork.release.set()


def _in_child() -> None:
    _fork.held.close()
    for worker in list(_workers):
        worker.restart_in_child()


@atexit.register
def _at_exit() -> None:
    for worker in list(_workers):
        worker.shut_out_others()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
