"""Lets work on another thread end early, once nobody waits for its result."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from typing import TypeVar

T = TypeVar("T")

_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")


def check_cancelled() -> None:
    """For long work to call between its steps."""
    if (event := _cancelled.get(None)) is not None and event.is_set():
        raise CancelledError


async def in_thread(work: Callable[[], T], pool: Executor | None = None) -> T:
    """If the awaiting task is cancelled, the work's next `check_cancelled` raises."""
    context, event = contextvars.copy_context(), threading.Event()
    context.run(_cancelled.set, event)
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, context.run, work)
    finally:
        event.set()
