"""How many cores and how much memory this process may use, a container's quotas included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from lowering.errors import LoweringError

_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def thread_count(threads: int | None = None) -> int:
    """Check a number of threads. The default is one for each physical core that may be used."""
    if threads is not None:
        if not (isinstance(threads, int) and 1 <= threads <= 1024):
            raise LoweringError(f"threads ({threads!r}) is not a whole number from 1 to 1024")
        return threads
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # The kernels leave a core's second thread nothing to use.
    counts = [allowed or 1, psutil.cpu_count(logical=False) or allowed or 1]
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(max(1, math.floor(quota / period + 0.5)))
    return min(counts)


def available_memory() -> int:
    """Return the bytes that can still be allocated. Cached files count as free."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        files = "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"
        match _numbers(group, *files):
            case [limit, used]:
                amounts.append(max(0, limit - used + _cached_bytes(group)))
    return min(amounts)


def address_budget() -> int:
    """Return how many bytes of addresses one session may reserve for its caches, on POSIX.

    That is more than the memory, as much of a short sequence's page is never touched. Under a
    limit on address space it is a quarter of what is left, so that later sessions find room too.
    """
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    wanted = min(8 * int(psutil.virtual_memory().total), 1 << 40)
    if limit == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, (limit - int(psutil.Process().memory_info().vms)) // 4)


def _groups(controller: str) -> Iterator[Path]:
    """Yield this process's Linux control group and those above it, since each may set a limit.

    In version 1 each controller has a tree of its own, and in version 2 the one tree has no name.
    A container may see its own group as the root, and the rest of its path then does not exist.
    """
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            tree = _CONTROL_GROUPS / controller if controllers else _CONTROL_GROUPS
            own = PurePosixPath(path.lstrip("/"))
            yield from (tree / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Read the numbers in those of the files that exist. "max" and -1, for no limit, give none."""
    return [int(word) for file in files for word in _read(group / file).split() if word.isdigit()]


def _cached_bytes(group: Path) -> int:
    counts = dict(map(str.split, _read(group / "memory.stat").splitlines()))
    # In version 1, only the totals include the groups below.
    names = "active_file", "inactive_file"
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
