"""What this process may use of its machine: cores and memory, and hints to the allocator."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROC = Path("/proc/self")
_LARGE_BLOCK_BYTES = 31 << 20  # glibc ignores those of 32 MiB and more


def available_cores() -> int:
    """Count the cores that this process may run on, but no more than its container's CPU limit.

    A pod that is limited to 2 CPUs still sees all 64 cores of its node. A limit of 2.5 counts as 3.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [limit for folder in _cgroups("cpu") if (limit := _cpu_limit(folder))]
    return min([cores or 1, *limits])


def memory_bytes() -> int:
    """Return the size of the machine's memory, or its container's limit if that is lower."""
    limits = [limit for folder in _cgroups("memory") if (limit := _memory_limit(folder))]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and of each above it. See cgroups(7)."""
    try:
        groups = os.fsdecode((_PROC / "cgroup").read_bytes())
        mounts = os.fsdecode((_PROC / "mountinfo").read_bytes())
    except OSError:  # not Linux
        return
    for group_pattern, mount_pattern in (
        (r"^0::(.*)", r"cgroup2 "),
        # Version 1 has a tree for each controller.
        (rf"^\d+:(?:\S*,)?{controller}(?:,[^:]*)?:(.*)", rf"cgroup \S+ \S*\b{controller}\b"),
    ):
        if not (group := re.search(group_pattern, groups, re.M)):
            continue
        for mount in re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {mount_pattern}", mounts, re.M):
            # A container's mount shows only the part of the tree below `root`.
            root, top = (Path(path.replace(r"\040", " ")) for path in mount)
            ours = Path(group[1])
            below = ours.relative_to(root) if ours.is_relative_to(root) else Path()
            yield from (top / folder for folder in (below, *below.parents))


def _cpu_limit(cgroup: Path) -> int | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in files).split())
            if quota > 0 and period > 0:
                return math.ceil(quota / period)
    return None


def _memory_limit(cgroup: Path) -> int | None:
    for name in ("memory.max", "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no limit is "max" in version 2, and huge in version 1
            return int((cgroup / name).read_text())
    return None


@cache
def reuse_freed_memory() -> None:
    """Keep glibc from returning buffers of a few megabytes to the kernel, only to fault them in.

    Freeing one large block raises its thresholds for that (mallopt(3), M_MMAP_THRESHOLD), as any
    large array would. Other allocators are not affected.
    """
    bytes(_LARGE_BLOCK_BYTES)


def release_freed_memory() -> None:
    """Have glibc return to the kernel what threads that have ended left in their arenas."""
    # Python can be built without ctypes or linked statically, and only glibc has the function.
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
