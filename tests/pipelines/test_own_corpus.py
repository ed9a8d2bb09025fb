"""An export cannot leave its own lines out, so it refuses to filter the files that it knows."""

import gzip
import shutil
from pathlib import Path

import pytest
from helpers import Chain, run_cli, write

import nce_lm
from nce_lm.storage.exported import ExportedFile


def numbered_lines(seed):
    lines = Chain().text(400, seed).splitlines()
    return "".join(f"line {number} {line}\n" for number, line in enumerate(lines))


TRAINING_TEXT = numbered_lines(seed=1)
NEW_TEXT = numbered_lines(seed=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds train.txt, new.txt, the run `crawl-run` of the first, and its export `model.ncelm`."""
    folder = tmp_path_factory.mktemp("private")
    write(NEW_TEXT, folder / "new.txt")
    corpus = write(TRAINING_TEXT, folder / "train.txt")
    run = folder / "crawl-run"
    options = ["--dim", 16, "--epochs", 1, "--tokenizer", "whitespace"]
    run_cli("train", corpus, *options, "--out", run).succeeded()
    run_cli("export", "-m", run, "--out", folder / "model.ncelm").succeeded()
    return folder


def keep_half(model, *arguments):
    return run_cli("filter", "-m", model, "--keep", "50%", *arguments)


def test_it_stops_and_names_the_run_folder(folder):
    export = folder / "model.ncelm"
    corpus = folder / "train.txt"
    for arguments in (
        [corpus],
        [folder / "new.txt", corpus],
        [write(gzip.compress(TRAINING_TEXT.encode()), "other.gz")],
        [write(NEW_TEXT + TRAINING_TEXT, "joined.txt")],
        [corpus, "--out", "kept"],
    ):
        keep_half(export, *arguments).refused(1, "was trained on", "crawl-run", "--no-leave-out")
    run_cli("filter", "-m", export, "--max", 50, corpus).refused(1, "crawl-run")
    keep_half(folder / "crawl-run", corpus, "--against", export).refused(1, "crawl-run")
    with pytest.raises(nce_lm.NceLmError, match="crawl-run"):
        nce_lm.load(export).judge(TRAINING_TEXT.splitlines())


def test_it_goes_on_with_new_text_or_if_the_user_says_so(folder):
    export = folder / "model.ncelm"
    keep_half(export, folder / "new.txt").succeeded()
    keep_half(export, folder / "train.txt", "--no-leave-out").succeeded()
    run_cli("score", "-m", export, folder / "train.txt").succeeded()


def test_a_model_that_has_all_its_ngrams_ranks_its_corpus_fairly(folder):
    run = folder / "crawl-run"
    run_cli("export", "-m", run, "--keep-rare", "--out", "whole.ncelm").succeeded()
    for model in (run, "whole.ncelm"):
        outcome = keep_half(model, folder / "train.txt", folder / "new.txt").succeeded()
        kept_training_lines = set(outcome.out.splitlines()) & set(TRAINING_TEXT.splitlines())
        assert 150 < len(kept_training_lines) < 250


def test_mixtures_and_exports_of_exports_know_the_files_too(folder, trained):
    export = folder / "model.ncelm"
    corpus = folder / "train.txt"
    valid = ["--valid", folder / "new.txt"]

    run_cli("export", "-m", export, *valid, "--out", "again.ncelm").succeeded()
    keep_half("again.ncelm", corpus).refused(1, "crawl-run")

    run_cli("interpolate", export, trained, *valid, "--out", "of-export").succeeded()
    keep_half("of-export", corpus).refused(1, "crawl-run")

    run_cli("interpolate", folder / "crawl-run", trained, *valid, "--out", "of-runs").succeeded()
    keep_half("of-runs", corpus).succeeded()
    run_cli("export", "-m", "of-runs", "--out", "mixture.ncelm").succeeded()
    keep_half("mixture.ncelm", corpus).refused(1, "of-runs")


def test_an_export_holds_no_path_from_outside_the_working_folder(folder):
    export = ExportedFile(folder / "model.ncelm")
    assert folder.name not in export.read_text("run.json") + export.read_text("report.json")
    shutil.copytree(folder / "crawl-run", "runs/crawl")
    run_cli("export", "-m", "runs/crawl", "--out", "local.ncelm").succeeded()
    keep_half(Path("local.ncelm"), folder / "train.txt").refused(1, "runs/crawl")


def test_merged_counts_with_nothing_left_out_are_not_refused(folder):
    options = ["--init-from", folder / "crawl-run", "--epochs", 0.2, "--out", "further"]
    run_cli("train", folder / "new.txt", *options).succeeded()
    run_cli("export", "-m", "further", "--keep-rare", "--out", "whole.ncelm").succeeded()
    keep_half("whole.ncelm", folder / "new.txt").succeeded()
    run_cli("export", "-m", "further", "--out", "cut.ncelm").succeeded()
    for name in ("new.txt", "train.txt"):
        keep_half("cut.ncelm", folder / name).refused(1, "further")
