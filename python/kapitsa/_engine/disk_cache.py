"""Opens the folder in which prefix snapshots outlive the process. csrc/engine/ reads and writes."""

import os
from dataclasses import dataclass
from pathlib import Path

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._base.home import digest, expand
from kapitsa._engine.kv import arithmetic_of

USUAL_DISK_MB = 16384
_LAYOUT = 3  # raise it when a snapshot's bytes change, by a new layout or by a kernel's rounding


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    capacity: int

    def attach(self, engine: _core.Engine, builder: _core.EngineBuilder, *weights: object) -> None:
        """`weights` are all else that keys and values depend on."""
        identity = digest(_LAYOUT, _core.VERSION, arithmetic_of(builder), *weights)
        engine.use_disk(os.fsencode(self.folder), identity, self.capacity)


def open_disk_cache(cache_dir: object, megabytes: object) -> DiskCache | None:
    if cache_dir is None:
        if megabytes is not None:
            raise KapitsaError("cache_dir_mb does nothing without cache_dir")
        return None
    size = USUAL_DISK_MB if megabytes is None else megabytes
    capacity = checks.integer("cache_dir_mb", size, range(1, 2**31)) << 20
    folder = expand(checks.location("cache_dir", cache_dir)).absolute() / "snapshots"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # one that exists may be the user's own
        owner = folder.stat().st_uid
    except OSError as error:
        raise KapitsaError(f"cannot use {folder} for cache_dir: {error.strerror}") from None
    if os.geteuid() not in (owner, 0):  # who could plant snapshots in it
        raise KapitsaError(f"cannot use {folder} for cache_dir: it belongs to another user")
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise KapitsaError(f"cannot use {folder} for cache_dir: it cannot be read and written")
    return DiskCache(folder, capacity)
