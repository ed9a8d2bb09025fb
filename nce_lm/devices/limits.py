"""Finds how many cores and how much RAM this process may use, and whether it gets those cores.

In a container or under a scheduler, that is less than the machine has. Linux enforces the limits
through control groups (cgroups), whose files have different names in versions 1 and 2. Each
function takes the `root` of the file system, so that a test can supply those files.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def allowed_cores(root: Path = _ROOT) -> int:
    """Return the number of cores in the affinity mask, capped by any cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        quota_and_period = _read_integers(group, "cpu.max")  # version 2
        if not quota_and_period:  # Version 1 has two files, and a quota of -1 for no limit.
            quota_and_period = _read_integers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match quota_and_period:
            case [quota, period] if quota > 0:  # The group gets `quota` µs of CPU in each `period`.
                limits.append(math.ceil(quota / period))
    return min(limits)


def allowed_memory(root: Path = _ROOT) -> int:
    """Return the machine's RAM in bytes, capped by any cgroup's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _control_groups(root, "memory"):
        limits += _read_integers(group, "memory.max")  # version 2
        limits += _read_integers(group, "memory.limit_in_bytes")  # version 1
    return min(limits)


def seconds_kept_waiting(root: Path = _ROOT) -> float:
    """Return how long the main thread has been ready to run with no free core, or 0 if unknown."""
    match _read_integers(root / "proc/self", "schedstat"):
        case [_running_nanoseconds, waiting_nanoseconds, *_]:
            return waiting_nanoseconds / 1e9
    return 0.0


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, and of their ancestors, which limit it too."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:  # Version 2 has one hierarchy for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount / folder


def _read_integers(folder: Path, *names: str) -> list[int]:
    """Return the integers in those files, or none at all if a file is absent or says "max"."""
    integers: list[int] = []
    try:
        for name in names:
            integers += map(int, (folder / name).read_text().split())
    except (OSError, ValueError):
        return []
    return integers
