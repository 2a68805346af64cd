"""Lets models that each have a pool of spinning threads use the cores one after another."""

import threading


class Turns:
    """A semaphore that serves its waiters in order. Under a plain one, the thread that has just
    left would get back in before any other had woken."""

    def __init__(self, places: int = 1) -> None:
        self._changed = threading.Condition()
        self._tickets, self._admitted = 0, places

    def __enter__(self) -> None:
        with self._changed:
            ticket, self._tickets = self._tickets, self._tickets + 1
            self._changed.wait_for(lambda: ticket < self._admitted)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._admitted += 1
            self._changed.notify_all()
