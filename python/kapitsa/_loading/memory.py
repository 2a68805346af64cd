"""Refuses a model that cannot fit, before the system kills the process for trying."""

import contextlib
import os
import resource
from pathlib import Path

from kapitsa._base.errors import KapitsaError


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a cgroup or a resource limit says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    groups = [Path()]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            controllers, _, group = line.partition(":")[2].partition(":")
            if not controllers or "memory" in controllers.split(","):
                own = Path(group.lstrip("/"))
                groups += [own, *own.parents]
    mount = root / "sys/fs/cgroup"
    for group_path in groups:
        for file in (group_path / "memory.max", "memory" / group_path / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
                limits.append(int((mount / file).read_text()))
    return min(limits)


def check_fits(name: str, weight_bytes: int) -> None:
    if weight_bytes > (limit := memory_limit()):
        raise KapitsaError(
            f"{name} is too large: its weights take {format_size(weight_bytes)}, and this machine "
            f"allows {format_size(limit)} of memory; use fewer bits or a smaller model"
        )


def format_size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"
