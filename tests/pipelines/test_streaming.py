"""How the commands that stream behave towards pipes, terminals, disks and memory."""

import os
import pty
import random
import re
import select
import signal
import subprocess
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import COMMAND, run_cli, run_process, write

from nce_lm.io import records


def start(*arguments, stderr=subprocess.PIPE, env=None):
    """Start a command with unbuffered pipes for its input and its output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    return subprocess.Popen([*COMMAND, *arguments], bufsize=0, env=env, **pipes)


def becomes_readable(file, seconds):
    readable, _, _ = select.select([file], [], [], seconds)
    return bool(readable)


@pytest.mark.parametrize("command", ["score", "filter --max 1e9", "rescore --format kaldi"])
def test_a_program_that_waits_gets_its_answer_and_a_closed_pipe_ends_quietly(command, trained):
    with start(*command.split(), "-m", trained) as child:
        for _ in range(3):
            child.stdin.write(b"w1 w2\n")
            assert becomes_readable(child.stdout, 60)
            assert child.stdout.read(4096).count(b"\n") == 1
        child.stdout.close()
        with suppress(BrokenPipeError):
            while True:
                child.stdin.write(b"w1 w2\n" * 1000)
        assert child.wait() == 128 + signal.SIGPIPE
        assert child.stderr.read() == b""


def test_memory_does_not_grow_with_the_input(trained, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 20_000)
    monkeypatch.setattr("nce_lm.io.files.BUFFER_BYTES", 20_000)
    monkeypatch.setattr("nce_lm.io.files._HEAD_BYTES", 20_000)
    monkeypatch.setattr("nce_lm.text.coverage._SAMPLE_SIZE", 100)
    monkeypatch.setattr("nce_lm.cli.streams.write_out", len)  # The output is discarded.

    def peak_bytes(num_lines):
        path = write("".join(f"w1 {random.random()} {random.random()}\n" for _ in range(num_lines)))
        tracemalloc.start()
        run_cli("score", "-m", trained, path).succeeded()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peak_bytes(1)  # The first run also imports modules.
    short_peak = peak_bytes(2000)
    assert peak_bytes(16_000) < 1.2 * short_peak


def errors_when_appending(run, input_path, output_path):
    with Path(output_path).open("ab") as output:
        command = [*COMMAND, "score", "-m", run, input_path]
        return subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True).stderr


def test_an_output_that_is_the_input_is_refused(trained):
    path = write("w1\n")
    assert "both an input and the output" in errors_when_appending(trained, path, path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gets_a_message(trained):
    errors = errors_when_appending(trained, write("w1\n"), "/dev/full")
    assert re.fullmatch("error: cannot write to standard output: .*\n", errors)


def test_a_long_job_draws_a_bar_on_standard_error_only(trained):
    our_end, childs_end = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    screen = b""
    with start("score", "-m", trained, stderr=childs_end, env=env) as child:
        while "━" not in screen.decode(errors="ignore"):
            child.stdin.write(b"w1\n")
            assert float(child.stdout.readline()) < 0
            if becomes_readable(our_end, 0.1):
                screen += os.read(our_end, 4096)
        child.stdin.close()
    os.close(our_end)
    os.close(childs_end)
    assert b"Scoring" in screen


def test_standard_input_is_the_default_and_the_locale_has_no_say(trained):
    env = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    outcome = run_process("score", "-m", trained, "--format=kenlm", stdin="é".encode(), env=env)
    assert outcome.succeeded().out.startswith("é=0 2 ")
