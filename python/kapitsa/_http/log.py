"""Writes the log to stderr from a thread, so that a pipe that nobody reads stops no reply."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator

from kapitsa._base.progress import is_quiet

_MOST_WAITING = 10_000  # lines, beyond which new ones are dropped
_LAST_LINES_SECONDS = 1


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() < _MOST_WAITING:
            self.lines.put(self.format(record))

    def write(self) -> None:
        """Not through sys.stderr, whose lock Python must get in order to exit."""
        while (line := self.lines.get()) is not None:
            with contextlib.suppress(OSError):
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def logging_requests() -> Iterator[None]:
    logger, handler = logging.getLogger("kapitsa"), _Handler()
    writer = threading.Thread(target=handler.write, name="kapitsa-log", daemon=True)
    writer.start()
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if is_quiet() else logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
        handler.lines.put(None)
        writer.join(_LAST_LINES_SECONDS)
