"""Keeps a fork from copying a lock that another thread holds, which the child could never take."""

import threading
import weakref
from contextlib import AbstractContextManager, ExitStack


class _Gate:
    def __init__(self) -> None:
        self.lock = threading.RLock()


_gates: weakref.WeakSet[_Gate] = (
    weakref.WeakSet()
)  # one for each thread, which so waits for no other
_new_gates = threading.RLock()
_own = threading.local()


def without_forks() -> AbstractContextManager[object]:
    """For work that takes locks: those of imports, of `cached_property` and of other libraries."""
    if not hasattr(_own, "gate"):
        with _new_gates:
            _own.gate = _Gate()
            _gates.add(_own.gate)
    gate: _Gate = _own.gate
    return gate.lock


def hold_all(held: ExitStack) -> None:
    """Returns when no other thread is at such work. None can begin until `held` is closed."""
    held.enter_context(_new_gates)
    for gate in list(_gates):
        held.enter_context(gate.lock)
