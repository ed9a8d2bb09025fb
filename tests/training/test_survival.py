"""Signals, kills, full disks, closed terminals and rival runs: none of them loses a run's work."""

import errno
import fcntl
import itertools
import os
import pty
import re
import resource
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from helpers import (
    COMMAND,
    PLAIN_CPU,
    ROOT,
    SAMPLE,
    run_cli,
    same_weights,
    stopping_after,
    wait_for,
    write,
)

import nce_lm

OPTIONS = "--dim", "8", "--set", "train.sequences=4", *PLAIN_CPU, "--threads", "1"


def arguments(epochs=2, out="run"):
    """Return a command that starts or resumes a small run. It ends with --resume."""
    return ["train", SAMPLE, *OPTIONS, "--epochs", str(epochs), "--out", out, "--resume"]


@contextmanager
def disposition(number, handler):
    """Give a signal that handler for the length of the block."""
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_saves_and_exits(number):
    # The suite itself may have inherited an ignored signal, from nohup or as a background job.
    with disposition(number, signal.SIG_DFL), stopping_after(3, number=number):
        run_cli(*arguments()).refused(128 + number, number.name, "saved in run")
    assert "Resuming at step 3" in run_cli(*arguments()).succeeded().err


def test_nohup_is_respected():
    with disposition(signal.SIGHUP, signal.SIG_IGN), stopping_after(3, number=signal.SIGHUP):
        run_cli(*arguments()).succeeded()


def test_a_background_job_still_saves_on_sigint():
    """A shell starts `command &` with SIGINT ignored, and its script may then send that signal."""
    with disposition(signal.SIGINT, signal.SIG_IGN), stopping_after(3, number=signal.SIGINT):
        run_cli(*arguments()).refused(130, "saved in run")


def test_a_kill_between_any_two_changes_to_the_folder_loses_nothing(monkeypatch):
    """A copy of the folder is what a kill at that moment would leave."""
    copies = itertools.count()

    def copying_first(real_change):
        def change(path, *more, **options):
            if "run" in Path(path).parts:
                shutil.copytree("run", f"killed/{next(copies)}")
            return real_change(path, *more, **options)

        return change

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "link"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        run_cli(*arguments()).succeeded()
    names = sorted(os.listdir("run"))  # noqa: PTH208
    assert next(copies) > 25
    for folder in Path("killed").iterdir():
        if (folder / "best.safetensors").exists() or (folder / "last.safetensors").exists():
            assert nce_lm.load(folder).score("the river").log_prob < 0
        run_cli(*arguments(out=folder)).succeeded()
        assert same_weights("run", folder)
        assert sorted(path.name for path in folder.iterdir()) == names


def test_a_real_kill_frees_the_folder_and_a_living_run_keeps_it(monkeypatch):
    monkeypatch.setattr("nce_lm.training.output_folder.LOCK_SECONDS", 0.2)
    command = [*COMMAND, *arguments(20), "--set", "runtime.checkpoint_every=0.001"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for("run/last.safetensors", process)
        process.send_signal(signal.SIGSTOP)
        try:
            run_cli(*arguments(20)).refused(1, "another run is writing to run")
            run_cli(*arguments(20)[:-1], "--overwrite").refused(1, "another run")
        finally:
            process.kill()
    assert "Resuming" in run_cli(*arguments(20)).succeeded().err
    run_cli(*arguments(20, "whole")).succeeded()
    assert same_weights("run", "whole")


def test_a_file_system_without_locks_gets_a_warning(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert "cannot lock run" in run_cli(*arguments()).succeeded().err


@pytest.mark.parametrize("too_large", ["training-state-3.safetensors", "last.safetensors"])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(too_large):
    with stopping_after(3):
        run_cli(*arguments())
    before = {path: path.read_bytes() for path in Path("run").glob("*.safetensors")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    max_file_bytes = len(before[Path("run", too_large)]) - 99
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        outcome = run_cli(*arguments())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    outcome.refused(1, "cannot save a checkpoint in run", "File too large", "--resume")
    assert {path: path.read_bytes() for path in Path("run").glob("*.safetensors")} == before
    for out in ("run", "whole"):
        run_cli(*arguments(out=out)).succeeded()
    assert same_weights("run", "whole")


@pytest.mark.parametrize("open_channel", [os.pipe, pty.openpty])
def test_training_outlives_its_log_and_its_terminal(open_channel):
    reading_end, writing_end = open_channel()
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*COMMAND, *arguments(20), "--json"], stdout=subprocess.PIPE, stderr=writing_end, env=env
    ) as process:
        os.close(writing_end)
        seen = b""
        with suppress(OSError):  # Read until training begins, and then hang up.
            while b"Budget" not in seen and (data := os.read(reading_end, 100)):
                seen += data
        os.close(reading_end)
        assert b'"perplexity"' in process.communicate(timeout=100)[0]
    assert process.returncode == 0


def test_the_slurm_job_in_the_docs_saves_requeues_and_finishes():
    (script,) = re.findall("#!/bin/bash.*?(?=```)", (ROOT / "docs/servers.md").read_text(), re.S)
    script = script.replace("--epochs 2", "--epochs 30")  # long enough to be interrupted
    stand_ins = {
        "srun": 'echo $$ > task; exec "$@"',
        "scancel": 'kill -"${1#--signal=}" $(cat task)',
        "scontrol": 'echo "$@" > requeued',
        "nce-lm": f'exec {shlex.join(COMMAND)} "$@" {shlex.join(OPTIONS)}',
    }
    for name, body in stand_ins.items():
        write(f"#!/bin/sh\n{body}\n", f"bin/{name}").chmod(0o755)
    shutil.copy(SAMPLE, "corpus.txt")
    env = os.environ | {
        "PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
    }
    with subprocess.Popen(["bash", "-c", script], env=env) as job:
        wait_for("runs/7/metrics.jsonl", job)
        job.send_signal(signal.SIGUSR1)
    assert Path("requeued").read_text() == "requeue 7\n"
    again = subprocess.run(["bash", "-c", script], env=env, capture_output=True, check=True)
    assert b"Resuming at step" in again.stderr
