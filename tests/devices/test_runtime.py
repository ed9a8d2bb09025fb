import io
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import SAMPLE, run_cli, write

from nce_lm.base import system
from nce_lm.base.errors import NceLmError
from nce_lm.base.workers import parallel_map
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices import runtime as device
from nce_lm.devices.runtime import choose_runtime
from nce_lm.training.loop import ContentionAlarm

V1 = "3:cpu,cpuacct:/job\n2:memory:/job"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 12),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 12),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 12),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(membership, files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    write(membership, "proc/self/cgroup")
    for name, content in files.items():
        write(content, f"sys/fs/cgroup/{name}")
    assert system.allowed_cores(Path()) == cores


@pytest.mark.parametrize(
    ("membership", "name"),
    [("0::/job", "job/memory.max"), (V1, "memory/job/memory.limit_in_bytes")],
)
def test_memory_follows_the_limit(membership, name):
    write(membership, "proc/self/cgroup")
    write("123456\n", f"sys/fs/cgroup/{name}")
    assert system.allowed_memory(Path()) == 123456


def test_a_missing_device_is_an_error(trained):
    run_cli("train", SAMPLE, "--device", "cuda:99").refused(1, "--device cuda:99")
    run_cli("eval", "-m", trained, "--device", "cuda:99").refused(1, "--device cuda:99")


def test_auto_warns_of_a_gpu_that_torch_cannot_use(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "has_nvidia_gpu", lambda: True)
    assert choose_runtime(RuntimeConfig(), training=True).is_cpu
    assert "this machine has a GPU, but torch" in caplog.text


@pytest.mark.parametrize(
    ("fast", "training", "precision"),
    [(True, True, "bf16"), (False, True, "fp32"), (True, False, "fp32")],
)
def test_auto_takes_bf16_only_for_training_where_it_is_fast(fast, training, precision, monkeypatch):
    monkeypatch.setattr(device, "_is_fast_at_bf16", lambda _: fast)
    assert choose_runtime(RuntimeConfig("cpu"), training=training).precision == precision


@pytest.mark.parametrize(("waiting", "warnings"), [(0.01, 0), (0.4, 1)])
def test_busy_cores_get_one_warning(waiting, warnings, monkeypatch, caplog):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr("nce_lm.training.loop.seconds_kept_waiting", lambda: waiting * now)
    alarm = ContentionAlarm(device.Runtime(torch.device("cpu"), threads=2))
    while now < 60:
        now += 1
        alarm.check()
    assert caplog.text.count("Fewer --threads") == warnings


def test_workers_keep_the_order_and_read_little_ahead():
    items = iter(range(-100, 0))
    results = parallel_map(abs, items, workers=2)
    assert [next(results) for _ in range(20)] == list(range(100, 80, -1))
    assert len(list(items)) > 70
    results.close()


def test_workers_do_not_touch_their_parents_streams(monkeypatch):
    class Stream(io.StringIO):
        def flush(self):
            Path(f"flushed-by-{os.getpid()}").touch()

    monkeypatch.setattr(sys, "stderr", Stream())
    assert list(parallel_map(abs, [-1, -2], workers=2)) == [1, 2]
    assert [path.name for path in Path().glob("flushed-*")] == [f"flushed-by-{os.getpid()}"]


def test_a_killed_worker_gets_a_message():
    with pytest.raises(NceLmError, match="fewer --threads"):
        list(parallel_map(os._exit, [1, 1], workers=2))
