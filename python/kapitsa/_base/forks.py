"""Keeps a fork from copying a lock that another thread holds, which the child could never take."""

import threading
import weakref
from contextlib import AbstractContextManager, ExitStack

# One lock for each thread, so that threads do not wait for each other.
_gates: weakref.WeakSet[AbstractContextManager[object]] = weakref.WeakSet()
_new_gates = threading.RLock()
_own = threading.local()


def without_forks() -> AbstractContextManager[object]:
    """For work that takes locks: those of imports, of `cached_property` and of other libraries."""
    if not hasattr(_own, "gate"):
        with _new_gates:
            _own.gate = threading.RLock()
            _gates.add(_own.gate)
    gate: AbstractContextManager[object] = _own.gate
    return gate


def hold_all(held: ExitStack) -> None:
    """Returns when no other thread is at such work. None can begin until `held` is closed."""
    held.enter_context(_new_gates)
    for gate in list(_gates):
        held.enter_context(gate)
