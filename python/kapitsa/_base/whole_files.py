"""Writes a small file whole or not at all."""

import contextlib
import os
import shutil
import threading
from pathlib import Path


def write_whole(path: Path, data: bytes, durable: bool = False) -> None:
    """Replaces `path`, and touches no other file that exists. It keeps its permissions. If it is
    `durable`, even a power cut leaves the old text or the new."""
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
    file = partial.open("xb")
    try:
        with file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
