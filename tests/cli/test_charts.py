"""Learning curves and TensorBoard's events show what metrics.jsonl holds."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import SAMPLE, SMALL_VECTORS, STORED, metrics_of, run_cli, stopping_after, write
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nce_lm.storage.run_folder import RunFolder
from nce_lm.training.charts import draw_curves


def texts_in(svg):
    return [element.text for element in ElementTree.parse(svg).findall(".//{*}text")]


def panels_of(*runs, title="", against="seconds"):
    figure = draw_curves([RunFolder(Path(run)) for run in runs], against)
    return [axes for axes in figure.axes if axes.get_title().startswith(title)]


def labels_in(panels):
    return [[line.get_label() for line in axes.lines] for axes in panels]


def scaled_copy(run, name, **factors):
    """Copy a run, and multiply some of its metrics."""
    shutil.copytree(run, name)
    lines = []
    for row in metrics_of(run):
        lines.append(json.dumps({key: row[key] * factors.get(key, 1) for key in row}) + "\n")
    write("".join(lines), f"{name}/metrics.jsonl")
    return name


@pytest.mark.parametrize("against", ["seconds", "tokens"])
def test_the_curves_are_the_metrics(against, trained, vector_run):
    panels = panels_of(trained, vector_run(), against=against)
    expected = [(trained, key) for key in ("valid_perplexity", "log_z_mean", "loss")]
    for axes, (run, key) in zip(panels, [*expected, (vector_run(), "loss")], strict=True):
        (line,) = axes.lines
        points = [[row[against], row[key]] for row in metrics_of(run) if key in row]
        assert line.get_xydata().tolist() == points
    assert len(panels_of(vector_run())) == 1


def test_only_losses_that_can_be_compared_share_an_axis(sample_run):
    runs = sample_run(), sample_run("--noise", "uniform"), sample_run("--seed", 1)
    unigram, uniform = "noise=unigram, seed=0", "noise=uniform, seed=0"
    other_seed = "noise=unigram, seed=1"
    assert labels_in(panels_of(*runs, title="Held-out")) == [[unigram, uniform, other_seed]]
    losses = panels_of(*runs, title="Training loss")
    assert labels_in(losses) == [[unigram, other_seed], [uniform]]
    assert losses[1].get_title() == "Training loss\nnoise=uniform"


def test_perplexities_of_different_tokens_get_separate_panels():
    panels = panels_of(STORED / "v1-words", STORED / "v1-bpe-stream", title="Held-out")
    assert len(panels) == 2
    assert "tokenizer" in panels[0].get_title()


def test_a_run_that_is_far_worse_or_slower_does_not_hide_the_others(trained):
    diverged = scaled_copy(trained, "diverged", valid_perplexity=1e200, log_z_mean=1e6)
    slow = scaled_copy(trained, "slow", seconds=100)
    (alone,) = panels_of(trained, title="Held-out")
    perplexity, log_z, _ = panels_of(trained, diverged, slow)
    assert perplexity.get_ylim() == alone.get_ylim()
    assert [note.get_text().partition(":")[0] for note in perplexity.texts] == ["↑ diverged"]
    assert (alone.get_xscale(), perplexity.get_xscale()) == ("linear", "log")
    assert log_z.get_yscale() == "symlog"
    run_cli("plot", trained, diverged, slow, "--out", "x.svg").succeeded()
    assert not [text for text in texts_in("x.svg") if "mathdefault" in (text or "")]


def test_every_stored_format_is_drawn():
    runs = sorted(metrics.parent for metrics in STORED.glob("*/metrics.jsonl"))
    run_cli("plot", *runs, "--out", "x.svg").succeeded()
    assert "Held-out perplexity (estimated)" in texts_in("x.svg")
    run_cli("plot", STORED / "classifier-v6").refused(1, "no metrics", "nce-lm compare")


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
