"""Learning curves and TensorBoard's events show what metrics.jsonl holds."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import SAMPLE, SMALL_VECTORS, metrics_of, run_cli, stopping_after, write
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nce_lm.training.charts import draw_curves


def texts_in(svg):
    return [element.text for element in ElementTree.parse(svg).findall(".//{*}text")]


@pytest.mark.parametrize("against", ["seconds", "tokens"])
def test_the_curves_are_the_metrics(against, trained, vector_run):
    runs = {"model": metrics_of(trained), "vectors": metrics_of(vector_run())}
    panels = draw_curves(runs, against).axes
    for axes, key in zip(panels, ("valid_perplexity", "loss", "log_z_mean"), strict=True):
        for line, rows in zip(axes.lines, runs.values(), strict=True):
            points = [[row[against], row[key]] for row in rows if key in row]
            assert line.get_xydata().tolist() == points
    assert len(draw_curves({"vectors": runs["vectors"]}, against).axes) == 1


def test_a_bare_plot_draws_the_latest_run_though_it_is_unfinished(trained):
    shutil.copytree(trained, "runs/two")
    shutil.copytree(trained, "runs/one", ignore=shutil.ignore_patterns("report.json"))
    Path("runs/one/metrics.jsonl").touch()
    assert "runs/one" in run_cli("plot").succeeded().err
    assert imread("curves.png").std() > 0.05


def test_names_stay_text(trained):
    names = ["_first", r"$\bad{$ <b>&", "灯台"]
    for name in [*names, "a\x1bb"]:
        shutil.copytree(trained, name)
    assert run_cli("plot", *names, "a\x1bb", "--out", "x.svg", "-q").succeeded().err == ""
    assert {*names, r"a\x1bb"} <= set(texts_in("x.svg"))
    run_cli("plot", *names, "--out", "x.PNG").succeeded()


def test_a_run_in_progress_is_drawn_as_far_as_it_is_whole(trained):
    run = shutil.copytree(trained, Path("run"))
    (run / "report.json").unlink()
    complete_rows = (run / "metrics.jsonl").read_text().splitlines(keepends=True)[:2]
    write("".join(complete_rows) + '[1]\n{"step": "x"}\n{"step": 9, "tok', "run/metrics.jsonl")
    run_cli("plot", "run", "--x", "tokens", "--out", "x.svg").succeeded()
    assert "Training loss" in texts_in("x.svg")
    write("", "run/metrics.jsonl")
    run_cli("plot", "run").refused(1, "no metrics yet")


def test_mistakes_get_advice(trained):
    run_cli("plot").refused(1, "has trained yet")
    run_cli("plot", "nowhere").refused(1, "does not exist")
    run_cli("plot", trained, "--out", "x.jpg").refused(2, ".png or .svg")
    run_cli("plot", trained, "--out", "no/x.png").refused(1, "cannot write to no/x.png")
    run_cli("plot", trained, "--x", "token").refused(2, "'tokens'")


@pytest.mark.parametrize("package", ["matplotlib", "tensorboard"])
def test_a_missing_extra_is_named_before_any_work(package, trained, monkeypatch):
    to_forget = package, "nce_lm.training.charts", "nce_lm.training.board"
    for name in list(sys.modules):
        if name.startswith(to_forget):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    command = ["plot", trained] if package == "matplotlib" else ["train", SAMPLE, "--tensorboard"]
    run_cli(*command).refused(1, f"pip install {package}")
    assert not Path("runs").exists()


def logged(run, key):
    return {event.step: event.value for event in EventAccumulator(run).Reload().Scalars(key)}


def test_tensorboard_gets_the_metrics_of_every_attempt_and_of_no_earlier_run():
    command = "train", SAMPLE, "--dim", 8, "--out", "run", "--tensorboard"
    with stopping_after(3):
        run_cli(*command, "--epochs", 4).refused(143)
    for options in (["--resume"], ["--epochs", 1, "--overwrite"]):
        run_cli(*command, *options).succeeded()
        for key in ("loss", "valid_perplexity"):
            expected = {row["step"]: row[key] for row in metrics_of("run") if key in row}
            assert logged("run", key) == pytest.approx(expected)


def test_tensorboard_follows_word_vectors(topics):
    run_cli("vectors", "train", topics, *SMALL_VECTORS, "--out", "run", "--tensorboard").succeeded()
    assert list(logged("run", "loss")) == [row["step"] for row in metrics_of("run")]
