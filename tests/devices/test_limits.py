"""The cores and the RAM that a process may use, read from made-up cgroup files."""

import os
from pathlib import Path

import pytest
from helpers import write

from nce_lm.devices.limits import allowed_cores, allowed_memory

# This is /proc/self/cgroup under cgroups version 1. Version 2 has one line, "0::PATH".
VERSION_1 = "3:cpu,cpuacct:/job\n2:memory:/job"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 12),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 12),
        (VERSION_1, {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 12),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(membership, files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    write(membership, "proc/self/cgroup")
    for name, content in files.items():
        write(content, f"sys/fs/cgroup/{name}")
    assert allowed_cores(Path()) == cores


@pytest.mark.parametrize(
    ("membership", "name"),
    [("0::/job", "job/memory.max"), (VERSION_1, "memory/job/memory.limit_in_bytes")],
)
def test_memory_follows_the_limit(membership, name):
    write(membership, "proc/self/cgroup")
    write("123456\n", f"sys/fs/cgroup/{name}")
    assert allowed_memory(Path()) == 123456
