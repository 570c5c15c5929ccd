"""Refuse work that cannot fit in memory, before it starts."""

from contextlib import suppress
from pathlib import Path

import psutil

from stats.errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:  # psutil sees the host, not the container
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def require_memory(needed: float, what: str, mend: str, free: int | None = None) -> None:
    free = free_memory() if free is None else free
    if needed > free:
        raise InputError(
            f"{what} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {mend}"
        )
