"""What this process is allowed to use, found without importing torch."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def allowed_cores(root: Path = _ROOT) -> int:
    """The cores in the affinity mask, capped by any cgroup quota."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def allowed_memory(root: Path = _ROOT) -> int:
    """Physical memory in bytes, capped by any cgroup limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def seconds_kept_waiting(root: Path = _ROOT) -> float:
    """How long the main thread has been ready to run with no core to run on; 0 if not known."""
    return sum(_numbers(root / "proc/self", "schedstat")[1:2]) / 1e9


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's buffers to the system, to be faulted in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, version 1 or 2, and their ancestors, which bind it too."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The integers in those files: none if one is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
