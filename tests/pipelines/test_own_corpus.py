"""An export cannot leave its own lines out, so it refuses to filter the files that it knows."""

import gzip
import shutil
from pathlib import Path

import pytest
from helpers import Chain, run_cli, write

import nce_lm
from nce_lm.storage.exported import ExportedFile

OWN = "".join(f"line {x} {line}\n" for x, line in enumerate(Chain().text(400, 1).splitlines()))
NEW = "".join(f"line {x} {line}\n" for x, line in enumerate(Chain().text(400, 2).splitlines()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds own.txt, new.txt, the run `crawl-run` of the first, and its export `model.ncelm`."""
    folder = tmp_path_factory.mktemp("private")
    write(NEW, folder / "new.txt")
    run = folder / "crawl-run"
    options = "--dim", 16, "--epochs", 1, "--tokenizer", "whitespace", "--out", run
    run_cli("train", write(OWN, folder / "own.txt"), *options).succeeded()
    run_cli("export", "-m", run, "--out", folder / "model.ncelm").succeeded()
    return folder


def filtered(model, *arguments):
    return run_cli("filter", "-m", model, "--keep", "50%", *arguments)


def test_it_stops_and_names_the_run_folder(folder):
    model, own, new = folder / "model.ncelm", folder / "own.txt", folder / "new.txt"
    packed, joined = write(gzip.compress(OWN.encode()), "other.gz"), write(NEW + OWN, "joined.txt")
    for arguments in [own], [new, own], [packed], [joined], [own, "--out", "kept"]:
        filtered(model, *arguments).refused(1, "was trained on", "crawl-run", "--no-leave-out")
    run_cli("filter", "-m", model, "--max", 50, own).refused(1, "crawl-run")
    filtered(folder / "crawl-run", own, "--against", model).refused(1, "crawl-run")
    with pytest.raises(nce_lm.NceLmError, match="crawl-run"):
        nce_lm.load(model).judge(OWN.splitlines())


def test_it_goes_on_where_the_ranking_is_fair_or_the_user_says_so(folder):
    model, own, run = folder / "model.ncelm", folder / "own.txt", folder / "crawl-run"
    filtered(model, folder / "new.txt").succeeded()
    filtered(model, own, "--no-leave-out").succeeded()
    run_cli("score", "-m", model, own).succeeded()
    run_cli("export", "-m", run, "--keep-rare", "--out", "whole.ncelm").succeeded()
    for fair in (run, "whole.ncelm"):
        kept = filtered(fair, own, folder / "new.txt").succeeded().out.splitlines()
        assert 150 < len(set(kept) & set(OWN.splitlines())) < 250


def test_mixtures_and_exports_of_exports_know_the_files_too(folder, trained):
    model, own, valid = folder / "model.ncelm", folder / "own.txt", ("--valid", folder / "new.txt")
    run_cli("export", "-m", model, *valid, "--out", "again.ncelm").succeeded()
    filtered("again.ncelm", own).refused(1, "crawl-run")
    run_cli("interpolate", model, trained, *valid, "--out", "of-export").succeeded()
    filtered("of-export", own).refused(1, "crawl-run")
    run_cli("interpolate", folder / "crawl-run", trained, *valid, "--out", "of-runs").succeeded()
    filtered("of-runs", own).succeeded()
    run_cli("export", "-m", "of-runs", "--out", "mixture.ncelm").succeeded()
    filtered("mixture.ncelm", own).refused(1, "of-runs")


def test_an_export_holds_no_path_from_outside_the_working_folder(folder):
    export = ExportedFile(folder / "model.ncelm")
    assert folder.name not in export.read_text("run.json") + export.read_text("report.json")
    shutil.copytree(folder / "crawl-run", "runs/crawl")
    run_cli("export", "-m", "runs/crawl", "--out", "local.ncelm").succeeded()
    filtered(Path("local.ncelm"), folder / "own.txt").refused(1, "runs/crawl")


def test_merged_counts_with_nothing_left_out_are_not_refused(folder):
    further = "--init-from", folder / "crawl-run", "--epochs", 0.2, "--out", "further"
    run_cli("train", folder / "new.txt", *further).succeeded()
    run_cli("export", "-m", "further", "--keep-rare", "--out", "whole.ncelm").succeeded()
    filtered("whole.ncelm", folder / "new.txt").succeeded()
    run_cli("export", "-m", "further", "--out", "cut.ncelm").succeeded()
    for name in ("new.txt", "own.txt"):
        filtered("cut.ncelm", folder / name).refused(1, "further")
