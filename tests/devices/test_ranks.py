"""Several processes under torchrun, on the CPU with gloo. They talk only on this machine."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    PLAIN_CPU,
    ROOT,
    SAMPLE,
    Outcome,
    run_cli,
    same_weights,
    torchrun,
    wait_for,
)

from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.cuda import choose_device
from nce_lm.devices.limits import allowed_memory
from nce_lm.devices.ranks import RankInfo, Ranks
from nce_lm.devices.torch_setup import choose_runtime


def launch(*arguments):
    """Start an nce-lm command under torchrun, with two ranks."""
    command = torchrun("-m", "nce_lm", *arguments)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    """Wait for a process to end, and return its outcome."""
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.terminate()
    return Outcome(process.returncode, out, err.decode())


def rank_process_ids(torchrun_process):
    children = subprocess.run(["pgrep", "-P", str(torchrun_process.pid)], capture_output=True)
    return sorted(map(int, children.stdout.split()))


def test_ranks_step_together():
    """tests/ranked.py has the checks."""
    outcome = subprocess.run(torchrun(ROOT / "tests" / "ranked.py", "cpu"), capture_output=True)
    assert outcome.returncode == 0, outcome.stderr.decode()
    assert outcome.stdout.count(b"checked") == 2


def test_two_ranks_learn_as_well_as_one_and_resume_exactly(chain_files):
    texts = chain_files / "train.txt", "--valid", chain_files / "valid.txt"
    options = "--dim", 16, "--epochs", 1, "--set", "model.dropout=0.1", "--json", *PLAIN_CPU
    command = "train", *texts, *options, "--resume", "--out"
    outcome = finish(launch(*command, "whole"))
    two = outcome.json()
    one = run_cli(*command, "alone").json()
    assert outcome.err.count("Budget") == 1
    assert (two["ranks"], two["tokens_trained"]) == (2, one["tokens_trained"])
    assert two["valid"]["perplexity"] == pytest.approx(one["valid"]["perplexity"], rel=0.03)

    # Each rank evaluated a part of the text, and together they covered it.
    alone = run_cli("eval", "-m", "whole", "--json").json()
    assert two["valid"] == pytest.approx(alone, rel=1e-5)
    assert two["calibration"]["tokens"] == alone["tokens"]

    # A signal to one rank stops both, at the same step.
    process = launch(*command, "run")
    wait_for("run/metrics.jsonl", process)
    os.kill(rank_process_ids(process)[1], signal.SIGUSR1)
    assert "Stopped by SIGUSR1" in finish(process).err
    run_cli(*command, "run").refused(2, "started with 2 ranks, and this job has 1")

    # A rank that dies ends the job.
    process = launch(*command, "run")
    wait_for("run/.lock", process)
    (state,) = Path("run").glob("training-state-*")
    while state.exists():  # It goes when the resumed run has saved a later checkpoint.
        assert process.poll() is None
    os.kill(rank_process_ids(process)[1], signal.SIGKILL)
    assert finish(process).status == 1
    assert not Path("run/report.json").exists()

    # After both, the run still ends as if it had never stopped.
    assert finish(launch(*command, "run")).json()["valid"] == two["valid"]
    assert same_weights("whole", "run")


def test_eval_on_two_ranks_gives_the_figures_of_one(trained):
    report = json.loads((trained / "report.json").read_text())
    figures = finish(launch("eval", "-m", trained, "--json", *PLAIN_CPU)).json()
    assert figures == pytest.approx(report["valid"], rel=1e-5)


def test_the_leaders_failure_ends_the_others_without_torchruns_help():
    Path("empty.txt").touch()
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "nce_lm", "train", "empty.txt", *PLAIN_CPU],
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank in "01"
    ]
    finish(processes[0]).refused(1, "empty.txt is empty")
    finish(processes[1]).refused(1, "rank 1: another rank has stopped")


def test_the_cores_and_the_memory_are_divided_among_the_local_ranks(monkeypatch):
    monkeypatch.setattr("nce_lm.devices.torch_setup.allowed_cores", lambda: 13)
    four_on_this_machine = Ranks(RankInfo(rank=5, world_size=8, local_rank=1, local_world_size=4))
    runtime = choose_runtime(RuntimeConfig("cpu"), four_on_this_machine, training=True)
    assert (runtime.threads, runtime.memory()) == (3, allowed_memory() // 4)


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("nce_lm.devices.cuda._find_fault", lambda _: None)
    second_of_two = Ranks(RankInfo(rank=3, world_size=4, local_rank=1, local_world_size=2))
    third_of_three = Ranks(RankInfo(rank=2, world_size=3, local_rank=2, local_world_size=3))
    assert str(choose_device("auto", second_of_two)) == "cuda:1"
    with pytest.raises(NceLmError, match="every rank on one GPU"):
        choose_device("cuda:0", second_of_two)
    with pytest.raises(NceLmError, match="--nproc-per-node"):
        choose_device("cuda", third_of_three)


def test_a_nonsensical_environment_is_refused(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    run_cli("train", SAMPLE).refused(2, "RANK=2, WORLD_SIZE=2", "torchrun")
