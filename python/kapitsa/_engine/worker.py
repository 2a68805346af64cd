"""Shares one engine among threads and streams.

Whoever needs tokens steps the engine, unless somebody already does, and hands every sequence's new
tokens to its owner. So requests join a batch without waiting, and there is no thread of our own.

Ctrl-C can land between any two Python instructions. Steps that must not be parted are therefore
chained with `map`, which runs them in C, and no lock is taken by a context manager of our own.
"""

import itertools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from kapitsa import _core
from kapitsa._base.errors import KapitsaError

T = TypeVar("T")
Delivery = _core.Output | BaseException

_POLL_SECONDS = 0.05  # how long the engine can stand idle after the thread that stepped it has left
# More than the engine runs at once. Each sequence in it takes memory, and time in every step.
_MOST_ADMITTED = 64
_EXIT_SECONDS = 10  # that the end of the program waits for a step


class Ticket:
    """One request's place in the engine."""

    def __init__(
        self, request: _core.Request, deliver: Callable[[Delivery], object] | None = None
    ) -> None:
        """`deliver` replaces the inbox. It is called by whichever thread steps the engine."""
        self.request = request
        self.inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        self.deliver = deliver or self.inbox.put
        self.ids: list[int] = []  # its sequence, once it has one
        self.added = 0.0
        self.delivered = 0.0  # when its latest tokens left the engine
        self.closed = False


def _shut_out_others(lock: "threading.RLock", last_user: list[int]) -> None:
    """Python ends a daemon thread where it next takes the GIL. Inside a Python drafter or
    constraint, that unwinds the round and aborts the process. So the exit waits for the step in
    progress, and lets no other thread start one."""
    last_user.append(threading.get_ident())
    if lock.acquire(timeout=_EXIT_SECONDS):
        lock.release()


class SharedEngine:
    def __init__(
        self, engine: _core.Engine, on_end: Callable[[_core.Engine, _core.Request], None]
    ) -> None:
        self.engine = engine
        self._on_end = on_end
        self._lock = threading.RLock()
        self._user: int | None = None  # the thread that is inside
        self._queued: set[int] = set()  # threads that wait to get in for something else than a step
        self._arrivals: deque[Ticket] = deque()
        self._departures: deque[Ticket] = deque()
        self._tickets: dict[int, Ticket] = {}
        self._last_user: list[int] = []  # the thread that is ending the program
        weakref.finalize(self, _shut_out_others, self._lock, self._last_user)

    def exclusively(self, action: Callable[..., T], *arguments: object) -> T:
        """For any other use of the engine or its backend. It goes before further steps."""
        try:
            self._queued.add(threading.get_ident())
            return self._inside(action, *arguments)
        finally:
            self._queued.discard(threading.get_ident())

    def open(self, ticket: Ticket) -> None:
        self._arrivals.append(ticket)

    def close(self, ticket: Ticket) -> None:
        """From any thread. It never waits, since the garbage collector may be the caller."""
        ticket.closed = True
        self._departures.append(ticket)
        if self._user is None and not self._last_user:
            self._unless_taken(self._free_departed)

    def advance(self) -> bool:
        """One step, for an owner of tickets that have no inbox. Says whether work is left."""
        self._inside(self._step, None)
        return self._inside(self.engine.busy) or bool(self._arrivals)

    def next_output(self, ticket: Ticket) -> _core.Output | None:
        """Waits for tokens. Gives None if the ticket is closed meanwhile."""
        while not ticket.closed:
            me = threading.get_ident()
            free = self._user == me or (self._user is None and self._queued <= {me})
            if free and ticket.inbox.empty() and self._unless_taken(self._step, ticket):
                continue
            try:
                item = ticket.inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(item, BaseException):
                raise item
            return item
        return None

    def _unless_taken(self, action: Callable[..., object], *arguments: object) -> bool:
        """A thread that waited for the lock could wait for many steps, with tokens in its inbox."""
        taken: list[bool] = []
        try:
            taken.extend(map(self._lock.acquire, [False]))
            if taken == [True]:
                self._inside(action, *arguments)
            return taken == [True]
        finally:
            if taken == [True]:
                self._lock.release()

    def _inside(self, action: Callable[..., T], *arguments: object) -> T:
        with self._lock:
            if self._last_user not in ([], [threading.get_ident()]):
                raise SystemExit  # which ends a thread in silence
            if self._user is not None:
                raise KapitsaError("an LLM cannot be used from inside one of its own rounds")
            try:
                self._user = threading.get_ident()
                self._free_departed()
                result = action(*arguments)
                self._free_departed()
                return result
            finally:
                self._user = None

    def _step(self, own: Ticket | None) -> None:
        self._admit_arrivals()
        self._deliver(None)  # what an interrupted step left behind
        if own is not None and not own.inbox.empty():
            return
        try:
            self.engine.step()
        except Exception as error:
            if not self.engine.failed():
                raise
            self._deliver(error)
        else:
            self._deliver(None)

    def _admit_arrivals(self) -> None:
        while self._arrivals and len(self._tickets) < _MOST_ADMITTED:
            ticket = self._arrivals[0]
            if not ticket.ids and not ticket.closed:
                ticket.added = time.perf_counter()
                try:
                    ticket.ids.extend(map(self.engine.add, [ticket.request]))
                except Exception as error:
                    ticket.deliver(error)
            if not ticket.closed:
                self._tickets.update(dict.fromkeys(ticket.ids, ticket))
            self._arrivals.popleft()

    def _deliver(self, error: Exception | None) -> None:
        for sequence in self.engine.ready():
            if ticket := self._tickets.get(sequence):
                ticket.delivered = time.perf_counter()
                output, copy = itertools.tee(map(self.engine.take, [sequence]))
                list(map(ticket.deliver, output))
                if next(copy).finish_reason is not None:
                    self._remove(sequence)
        for sequence in self.engine.failed():
            if ticket := self._tickets.get(sequence):
                ticket.deliver(error or KapitsaError("a round of this reply was interrupted"))
            self._remove(sequence)

    def _remove(self, sequence: int) -> None:
        self.engine.cancel(sequence)
        self._tickets.pop(sequence, None)

    def _free_departed(self) -> None:
        while self._departures:
            ticket = self._departures[0]
            for sequence in ticket.ids:
                self._remove(sequence)
            had_sequence, ticket.ids = bool(ticket.ids), []
            self._departures.popleft()
            if had_sequence:
                self._on_end(self.engine, ticket.request)
