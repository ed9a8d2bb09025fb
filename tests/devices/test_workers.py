"""Pools of worker processes and of threads."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nce_lm.base.errors import NceLmError
from nce_lm.base.workers import map_in_processes


def test_workers_keep_the_order_and_read_little_ahead():
    items = iter(range(-100, 0))
    results = map_in_processes(abs, items, workers=2)
    assert [next(results) for _ in range(20)] == list(range(100, 80, -1))
    assert len(list(items)) > 70
    results.close()


def test_workers_do_not_touch_their_parents_streams(monkeypatch):
    class Stream(io.StringIO):
        def flush(self):
            Path(f"flushed-by-{os.getpid()}").touch()

    monkeypatch.setattr(sys, "stderr", Stream())
    assert list(map_in_processes(abs, [-1, -2], workers=2)) == [1, 2]
    assert [path.name for path in Path().glob("flushed-*")] == [f"flushed-by-{os.getpid()}"]


def test_a_killed_worker_gets_a_message():
    with pytest.raises(NceLmError, match="fewer --threads"):
        list(map_in_processes(os._exit, [1, 1], workers=2))


def test_a_program_that_is_still_reading_ahead_ends_quietly():
    program = """
import itertools, sys
from nce_lm.base import workers

# A module that `sys` keeps alive has its globals cleared one by one, and these numbers come last.
sys.module = workers
workers.numbers = workers.read_ahead(itertools.count(), ahead=1)
print(next(workers.numbers), next(workers.numbers))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("0 1\n", "")
