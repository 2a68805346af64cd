"""Standard input beside a question: nobody asked for it, so it may stay silent for ever."""

import os
import select
import sys

from kapitsa import KapitsaError
from kapitsa._base.errors import notice

PAUSE_SECONDS: float = 1  # of a writer that has begun
MOST_BYTES = 64 << 20
_ADVICE = "add --file - to wait for all of it, or </dev/null to leave it alone"


def _read(seconds: float) -> bytes | None:
    """Empty at the end of the input, and None if nothing comes in that time."""
    try:
        if sys.stdin is None or sys.stdin.isatty():
            return b""
        ready, _, _ = select.select([sys.stdin], [], [], seconds)
        return os.read(sys.stdin.fileno(), 1 << 20) if ready else None
    except OSError:  # as under nohup, which opens it for writing
        return b""


def read_waiting() -> bytes:
    """If there is data now, all of it up to its end or a pause."""
    data = bytearray()
    while piece := _read(PAUSE_SECONDS if data else 0):
        data += piece
        if len(data) > MOST_BYTES:
            raise KapitsaError(f"standard input holds more than {MOST_BYTES >> 20} MiB")
    if data and piece is None:
        notice(
            f"standard input has paused, so the model gets its first {len(data)} bytes: {_ADVICE}"
        )
    return bytes(data)


def refuse_late() -> None:
    if (_read(0) or b"").strip():
        raise KapitsaError(f"data came on standard input too late for the model to see: {_ADVICE}")
