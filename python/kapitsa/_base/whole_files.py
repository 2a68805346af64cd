"""Writes a small file whole or not at all."""

import os
import threading
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Replaces `path`, and touches no other file that exists."""
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
    file = partial.open("xb")
    try:
        with file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
