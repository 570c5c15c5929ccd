"""Refuse work that cannot fit in memory, before it starts."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from stats.errors import InputError

_ADDRESSES_FOR_FRAMEWORKS = 2.7e9  # with their threads on two cores


class _Cgroups(NamedTuple):
    """Where a version of cgroups keeps a group's memory."""

    mount: str
    limit: str
    held: tuple[str, ...]
    """The lines of `memory.stat` that count memory which, unlike cached files, cannot be freed."""


_V1 = _Cgroups("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_V2 = _Cgroups("sys/fs/cgroup", "memory.max", ("anon", "shmem"))


def _groups(root: Path) -> Iterator[tuple[Path, _Cgroups]]:
    """This process's groups, and their ancestors. Slurm sets a job's limit a few levels up."""
    places = {_V1: Path(), _V2: Path()}
    with suppress(OSError):  # only Linux has the file
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers:
                places[_V2] = Path(place.lstrip("/"))
            elif "memory" in controllers.split(","):
                places[_V1] = Path(place.lstrip("/"))
    for version, own in places.items():
        for group in (own, *own.parents):
            yield root / version.mount / group, version


def _held(group: Path, version: _Cgroups) -> int:
    """By every process under the group's limit, or by this one if the group does not say."""
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return psutil.Process().memory_info().rss
    return sum(int(counts.get(name, 0)) for name in version.held)


def _address_limit() -> int | None:
    """That of `ulimit -v`, in bytes."""
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1
    return limit if limit > 0 else None


def require_room_for_frameworks() -> None:
    """Call this before they are imported. Short of addresses, they abort the process."""
    if (limit := _address_limit()) and limit < _ADDRESSES_FOR_FRAMEWORKS:
        raise InputError(
            f"ulimit -v allows {limit / 1e9:.1f} GB of memory, and JAX and PyTorch need "
            f"{_ADDRESSES_FOR_FRAMEWORKS / 1e9:.1f} GB before any model. Raise that limit."
        )


def free_memory(root: Path = Path("/")) -> int:
    """In bytes. psutil sees the host, and not the limit of a container or of a cluster's job."""
    free = psutil.virtual_memory().available
    for group, version in _groups(root):
        with suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
            free = min(free, int((group / version.limit).read_text()) - _held(group, version))
    if limit := _address_limit():
        free = min(free, limit - psutil.Process().memory_info().vms)
    return max(free, 0)


def require_memory(needed: float, what: str, mend: str, free: int | None = None) -> None:
    free = free_memory() if free is None else free
    if needed > free:
        raise InputError(
            f"{what} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {mend}"
        )
