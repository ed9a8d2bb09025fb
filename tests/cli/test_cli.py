"""The commands as a shell sees them."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SAMPLE, TINY, on_terminal, run_cli, run_process, write

from nce_lm.lm.training import initialisation


def test_train_then_a_bare_eval():
    trained = run_cli("train", SAMPLE, *TINY, "--test", SAMPLE).succeeded()
    assert trained.err.index("Budget 0.2 epochs, about") < trained.err.index("Exact evaluation")
    assert "\x1b" not in trained.err
    (run,) = Path("runs").iterdir()
    evaluated = run_cli("eval").succeeded()
    assert str(run) in evaluated.err
    perplexity = json.loads((run / "report.json").read_text())["valid"]["perplexity"]
    assert f"{perplexity:,.2f}" in trained.out
    assert f"{perplexity:,.2f}" in evaluated.out


def test_json_prints_the_report_and_quiet_prints_nothing_else(chain_files):
    outcome = run_cli(
        "train", chain_files / "small.txt", *TINY, "--out", "run", "--json", "--quiet"
    )
    assert outcome.json() == json.loads(Path("run/report.json").read_text())
    assert outcome.err == ""


def test_eval_takes_the_latest_finished_run(trained):
    run_cli("eval").refused(1, "no finished run", "nce-lm train")
    for name, finished_at in (("b-old", 1), ("a-new", 2), ("c-unfinished", 3)):
        shutil.copytree(trained, f"runs/{name}")
        os.utime(f"runs/{name}/report.json", (finished_at, finished_at))
    Path("runs/c-unfinished/report.json").unlink()
    assert "runs/a-new" in run_cli("eval").succeeded().err


def test_eval_reads_standard_input_only_when_asked(trained):
    ignored = run_process("eval", "-m", trained, "--json", stdin=b"w1 w2\n")
    assert ignored.json()["lines"] == 600
    assert "nce-lm eval -" in ignored.err
    read = run_process("eval", "-m", trained, "--json", "-", stdin=b"w1 w2\n")
    assert read.json()["tokens"] == 3


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_can_start(trained):
    shutil.copytree(trained, "run")
    write("mine", "run/notes.txt")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    run_cli("train", SAMPLE, "--out", "run").refused(1, "already holds a run", "--overwrite")
    run_cli("train", write(b"\xff"), "--out", "run", "--overwrite").refused(1, "not UTF-8")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    options = "--out", "run", "--overwrite", "--valid", "run/valid.txt", "--json"
    assert run_cli("train", SAMPLE, *TINY, *options).json()["valid"]["lines"] == 600
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_users_own_files_are_never_replaced():
    write("mine", "data/valid.txt")
    run_cli("train", SAMPLE, "--out", "data", "--overwrite").refused(
        1, "not a run's file", "valid.txt"
    )
    assert Path("data/valid.txt").read_text() == "mine"


def test_overwrite_spares_a_users_file_that_has_a_runs_name(trained):
    shutil.copytree(trained, "run")
    write("mine", "run/test.txt")
    run_cli("train", SAMPLE, "--out", "run", "--overwrite").refused(1, "run/test.txt")
    assert Path("run/test.txt").read_text() == "mine"


@pytest.mark.parametrize("option", ["--valid", "--test", "--out", "--vocab", "--tokenizer", "-q"])
def test_an_empty_name_does_not_mean_the_working_folder(option):
    run_cli("train", SAMPLE, option, "").refused(2, "empty")


def test_running_out_of_memory_gets_advice_and_spares_the_earlier_run(trained, monkeypatch):
    shutil.copytree(trained, "run")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros_like", lambda _: torch.empty(2**55))
        patch.setattr(initialisation, "aligned_zeros", lambda *_: np.empty(2**55))
        for options, setting in ((["--dim", 1000], "lower --dim"), (["-k", 9999], "lower -k")):
            outcome = run_cli("train", SAMPLE, *options, "--out", "run", "--overwrite")
            outcome.refused(1, "out of memory", setting)
    run_cli("eval", "-m", "run").succeeded()


def test_an_edited_vocabulary_is_noticed(trained):
    path = shutil.copytree(trained, Path("run")) / "vocabulary.tsv"
    path.write_text("".join(sorted(path.read_text().splitlines(keepends=True))))
    run_cli("eval", "-m", "run").refused(1, "vocabulary.tsv", "changed")


def test_runs_in_the_same_second_get_folders_of_their_own(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    for _ in range(2):
        run_cli("train", SAMPLE, *TINY).succeeded()
    assert sorted(path.name for path in Path("runs").iterdir()) == ["sample-now", "sample-now-2"]


@pytest.mark.parametrize("kept_fraction", [None, 0, 0.2])
@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "config.yaml",
        "vocabulary.tsv",
        "best.safetensors",
        "ngrams.safetensors",
        "valid.txt",
    ],
)
def test_a_damaged_run_folder_gets_a_message(name, kept_fraction, trained):
    path = shutil.copytree(trained, Path("run")) / name
    data = path.read_bytes()
    path.unlink()
    if kept_fraction is not None:
        path.write_bytes(data[: int(len(data) * kept_fraction)])
    run_cli("eval", "-m", "run").refused(1, name)


def test_a_newer_format_gets_a_message(trained):
    shutil.copytree(trained, "run")
    write('{"format_version": 99}', "run/run.json")
    run_cli("eval", "-m", "run").refused(1, "format version 99", "Upgrade")


def test_a_terminal_gets_a_progress_display(chain_files):
    status, screen = on_terminal("train", chain_files / "small.txt", *TINY, "--out", "[red]run")
    assert status == 0
    for shown in ("━", "tok/s", "loss", "valid ppl", "[red]run"):
        assert shown in screen
